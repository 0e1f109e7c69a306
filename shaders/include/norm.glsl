// A finished norm. It is value * unit, which float32 may be unable to hold.
struct Norm {
    float value;
    float unit;
    uint largest;  // the bits of the largest magnitude: INFINITE for infinity, above it for NaN
    float root;  // sqrt(norm + epsilon), which always fits
};
