// Sums of squares that neither overflow nor underflow (Blue, 1978): small, middling and big
// values are summed apart, each at its own scale. The order of additions is fixed, so every run
// gives the same bits.

const float SMALL_BELOW = 8.881784197001252e-16;  // 2^-50
const float BIG_ABOVE = 1099511627776.0;  // 2^40
const float SCALE_UP = 3.094850098213451e26;  // 2^88
const float SCALE_DOWN = 3.2311742677852644e-27;  // 2^-88

struct Squares {
    vec3 sums;  // small, middling, big
    uint largest;  // the bits of the largest magnitude
};

// Compensated addition (Kahan, 1965). Without `precise`, a compiler cancels the correction.
void accumulate(inout vec3 total, inout vec3 error, vec3 term) {
    precise vec3 corrected = term - error;
    precise vec3 sum = total + corrected;
    precise vec3 lost = (sum - total) - corrected;
    total = sum;
    error = lost;
}

shared Squares of_invocation[LARGEST_WORKGROUP];

// The result is complete in the first invocation. The workgroup's size is a power of two.
Squares sum_over_workgroup(Squares own) {
    uint id = gl_LocalInvocationID.x;
    for (uint distance = gl_WorkGroupSize.x / 2; distance > 0; distance /= 2) {
        if (id >= distance && id < 2 * distance) of_invocation[id] = own;
        barrier();
        if (id < distance) {
            own.sums += of_invocation[id + distance].sums;
            own.largest = max(own.largest, of_invocation[id + distance].largest);
        }
    }
    return own;
}
