struct Scalars {
    float lr;
    float rate;  // 1 - beta2
    float epsilon1, epsilon2;
    float d;
};
