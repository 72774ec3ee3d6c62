// Vector and curve math. Curves are evaluated here only for display: the server uses SciPy's PCHIP on the same knots.

const MIN_STROKE_POINTS = 3;
const MAX_STROKE_POINTS = 9;

export const clamp = (value, min, max) => Math.min(max, Math.max(min, value));
export const roundTo = (value, digits) => Number(value.toFixed(digits));
export const roundPoint = (point) => point.map((value) => roundTo(value, 1));
export const getDistance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
/** a + scale * b */
export const addVectors = (a, b, scale = 1) => a.map((value, axis) => value + scale * b[axis]);
export const subtractVectors = (a, b) => addVectors(a, b, -1);
/** `count` evenly spaced values from 0 to 1 inclusive. */
export const sampleUnitInterval = (count) => Array.from({ length: count }, (_, index) => index / (count - 1));

/** The one-sided three-point estimate, limited so that the end interval stays monotone. */
function computeEndTangent(width, nextWidth, slope, nextSlope) {
  const tangent = ((2 * width + nextWidth) * slope - width * nextSlope) / (width + nextWidth);
  if (tangent * slope <= 0) return 0;
  const overshoots = Math.sign(slope) !== Math.sign(nextSlope) && Math.abs(tangent) > 3 * Math.abs(slope);
  return overshoots ? 3 * slope : tangent;
}

/** The weighted harmonic mean of the two slopes, or 0 at a local extremum. */
function computeInteriorTangent(leftWidth, rightWidth, leftSlope, rightSlope) {
  const isMonotone = leftSlope * rightSlope > 0;
  if (!isMonotone) return 0;
  const leftWeight = 2 * rightWidth + leftWidth;
  const rightWeight = rightWidth + 2 * leftWidth;
  return (leftWeight + rightWeight) / (leftWeight / leftSlope + rightWeight / rightSlope);
}

/** The piecewise cubic Hermite interpolating polynomial (PCHIP) through `knots`, a list of [x, y] sorted by x. */
export function createPchip(knots) {
  const xs = knots.map(([x]) => x);
  const ys = knots.map(([, y]) => y);
  const widths = xs.slice(1).map((x, i) => x - xs[i]);
  const slopes = widths.map((width, i) => (ys[i + 1] - ys[i]) / width);
  const tangents = xs.map((_, i) => {
    if (slopes.length === 1) return slopes[0];
    if (i === 0) return computeEndTangent(widths[0], widths[1], slopes[0], slopes[1]);
    if (i === slopes.length) return computeEndTangent(widths.at(-1), widths.at(-2), slopes.at(-1), slopes.at(-2));
    return computeInteriorTangent(widths[i - 1], widths[i], slopes[i - 1], slopes[i]);
  });
  return (x) => {
    const leftKnotIndex = xs.findLastIndex((knotX) => knotX <= x);
    const i = Math.min(widths.length - 1, leftKnotIndex);
    const t = (x - xs[i]) / widths[i];
    const valueTerm = ys[i] + (ys[i + 1] - ys[i]) * t * t * (3 - 2 * t);
    const tangentTerm = widths[i] * t * (1 - t) * ((1 - t) * tangents[i] - t * tangents[i + 1]);
    return valueTerm + tangentTerm;
  };
}

/** A function from time in [0, 1] to [x, y]. The control points are evenly spaced in time. */
export function createTrajectoryCurve(controlPoints) {
  const times = sampleUnitInterval(controlPoints.length);
  const [getX, getY] = [0, 1].map((axis) => createPchip(controlPoints.map((point, i) => [times[i], point[axis]])));
  return (time) => [getX(time), getY(time)];
}

/** The point of a trajectory that is halfway in time between control points `index - 1` and `index`. */
export function getMidpointBefore(controlPoints, index) {
  const time = (index - 0.5) / (controlPoints.length - 1);
  return createTrajectoryCurve(controlPoints)(time);
}

/** Resample a freehand stroke at equal arc lengths, about `spacing` apart. */
export function resampleStroke(stroke, spacing) {
  const arcLengths = [0];
  for (let i = 1; i < stroke.length; i++) {
    arcLengths.push(arcLengths[i - 1] + getDistance(stroke[i], stroke[i - 1]));
  }
  const totalLength = arcLengths.at(-1);
  const pointCount = clamp(Math.round(totalLength / spacing) + 1, MIN_STROKE_POINTS, MAX_STROKE_POINTS);
  return sampleUnitInterval(pointCount).map((fraction) => {
    const targetLength = fraction * totalLength;
    const nextIndex = arcLengths.findIndex((length) => length >= targetLength);
    const i = Math.max(1, nextIndex);
    const t = (targetLength - arcLengths[i - 1]) / (arcLengths[i] - arcLengths[i - 1] || 1);
    return addVectors(stroke[i - 1], subtractVectors(stroke[i], stroke[i - 1]), t);
  });
}

/** Make a stroke end at `target`. A small error is distributed along the stroke; after a large one it is extended. */
export function snapStrokeEnd(stroke, target) {
  const endError = subtractVectors(target, stroke.at(-1));
  const extent = Math.max(...stroke.map((point) => getDistance(point, stroke[0])));
  if (Math.hypot(...endError) > extent / 2) return [...stroke, target];
  return stroke.map((point, index) => addVectors(point, endError, (index / (stroke.length - 1)) ** 2));
}
