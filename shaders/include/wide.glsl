// How 16 and 8 bytes lie in a buffer. A software driver moves each component of each invocation by
// itself, so with WIDE they are 64-bit integers, and take half as many moves.

#ifdef WIDE
#define Quad u64vec2
#define Pair uint64_t
#define from_pair unpackUint2x32
#define to_pair packUint2x32

uvec4 from_quad(Quad x) {
    return uvec4(from_pair(x.x), from_pair(x.y));
}

Quad to_quad(uvec4 x) {
    return Quad(to_pair(x.xy), to_pair(x.zw));
}
#else
#define Quad uvec4
#define Pair uvec2
#define from_pair(x) (x)
#define to_pair(x) (x)
#define from_quad(x) (x)
#define to_quad(x) (x)
#endif
