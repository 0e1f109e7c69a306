"""Special functions, from their series, for torch's models, which bring their own derivatives."""

from functools import partial
from math import factorial, inf, nan, pi

from .arithmetic import FLOOR, ROUND, SIGN, where
from .array import Array
from .functions import LOG1P, cos, exp, log, sin, sqrt
from .operands import apply, as_floats


def asinh(x: Array) -> Array:
    size = abs(as_floats(x))
    return apply(SIGN, x) * apply(LOG1P, size + size / (1 / size + sqrt(1 / size**2 + 1)))


def _scaled_erfc(x: Array) -> Array:
    """exp(x²) · erfc(|x|), from the fit in Numerical Recipes, section 6.2."""
    t = 2 / (2.0 + abs(x))
    tail = 0.27886807 + t * (-1.13520398 + t * (1.48851587 + t * (0.17087277 * t - 0.82215223)))
    fit = 1.00002368 + t * (0.37409196 + t * (0.09678418 + t * (t * tail - 0.18628806)))
    return t * exp(t * fit - 1.26551223)


def erfc(x: Array) -> Array:
    of_size = _scaled_erfc(x) * exp(-(x**2))
    return where(x < 0, 2 - of_size, of_size)


def erfcx(x: Array) -> Array:
    """exp(x²) · erfc(x)."""
    of_size = _scaled_erfc(x)
    return where(x < 0, 2 * exp(x**2) - of_size, of_size)


def _for_stirling(x: Array) -> tuple[Array, list[Array], Array]:
    """A value beyond 7, the steps that lead to it, and the angle that reflects a negative x."""
    z = where(x < 0, 1.0 - x, x)
    return z + 7.0, [z, *(z + float(i) for i in range(1, 7))], pi * (x - apply(ROUND, x))


def lgamma(x: Array) -> Array:
    z, steps, angle = _for_stirling(x)
    y = (z - 0.5) * log(z) - z + 0.91893853 + 1 / (12 * z + 0.4 / z) - sum(map(log, steps))
    return where(abs(x) == inf, inf, where(x < 0, log(pi / abs(sin(angle))) - y, y))


def digamma(x: Array) -> Array:
    z, steps, angle = _for_stirling(x)
    y = log(z) - (0.5 + 1 / (12 * z + 1.2 / z)) / z - sum(1 / step for step in steps)
    return where(x < 0, y - pi * cos(angle) / where(angle == 0, nan, sin(angle)), y)


def _hurwitz_zeta(s: int, x: Array) -> Array:
    """The sum of (x + k)⁻ˢ over k = 0, 1, ..., for a positive x, by Euler and Maclaurin."""
    z = x + 7.0
    tail = 1 / (s - 1) + (0.5 + s / (12 * z) * (1 - (s + 1) * (s + 2) / (60 * z**2))) / z
    return sum(((x + float(k)) ** -s for k in range(7)), tail * z ** (1 - s))


def polygamma(n: int, x: Array) -> Array:
    x = as_floats(x)
    if not n:
        return digamma(x)
    # The sum over all integers k has the period 1, which carries the function to a negative x.
    zeta, sign, part = partial(_hurwitz_zeta, n + 1), (-1) ** (n + 1), x - apply(FLOOR, x)
    reflected = zeta(part) + sign * (zeta(1 - part) - zeta(1 + abs(x)))
    return float(sign * factorial(n)) * where(x < 0, reflected, zeta(abs(x)))
