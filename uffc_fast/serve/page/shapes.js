// Paint as shapes: { tool, size, points } in the photo's pixels, which is what the server is sent.

const COLOUR = "#ff2d87";

export const isRound = (tool) => tool === "brush" || tool === "eraser";

const distance = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]);
const rounded = (point, parts) => point.map((value) => Math.round(value * parts) / parts);

export function beginShape(tool, size, point) {
  return { tool, size, points: [rounded(point, tool === "rectangle" ? 1 : 10)] };
}

/** Carry `shape` on to `point`. Points are kept only if they are `spacing` apart. */
export function extendShape({ tool, size, points }, point, spacing) {
  if (tool === "rectangle") {
    points[1] = rounded(point, 1);
    return;
  }
  const least = Math.max(spacing, isRound(tool) ? size / 8 : 0);
  if (points.length > 1 && distance(points.at(-1), points.at(-2)) < least) points.pop();
  points.push(rounded(point, 10));
}

/** Whether it covers any of a photo of this size. A click with a lasso or a rectangle does not. */
export function touchesPhoto({ tool, size, points }, sides) {
  const reach = isRound(tool) ? size / 2 : 0;
  const spans = (side, axis) => {
    const least = points.reduce((most, point) => Math.min(most, point[axis] - reach), side);
    const most = points.reduce((least, point) => Math.max(least, point[axis] + reach), 0);
    return Math.max(least, 0) < Math.min(most, side);
  };
  return sides.every(spans) && (tool !== "lasso" || points.length > 2);
}

/** Draw on a context that is in the photo's pixels. `hairline` is the width of an outline. */
export function drawShape(context, { tool, size, points }, hairline = 0) {
  context.globalCompositeOperation = tool === "eraser" ? "destination-out" : "source-over";
  context.fillStyle = context.strokeStyle = COLOUR;
  context.lineCap = context.lineJoin = "round";
  context.lineWidth = isRound(tool) ? size : hairline;
  const [x, y] = points[0];
  context.beginPath();
  context.arc(x, y, isRound(tool) ? size / 2 : 0, 0, 2 * Math.PI);
  context.fill();
  context.beginPath();
  if (tool === "rectangle") context.rect(x, y, points.at(-1)[0] - x, points.at(-1)[1] - y);
  else for (const point of points) context.lineTo(...point);
  if (!isRound(tool)) context.fill("evenodd"); // the server's rule
  if (isRound(tool) || hairline) context.stroke();
}
