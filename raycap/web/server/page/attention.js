// Shades a picture except where the model looked. The canvas is stretched over the picture,
// which undoes the squashing that came before the encoder.

const SHADE = [12, 16, 30];
const DARKEST = 0.78;
const BLUR_IN_CELLS = 0.55;

/** For each pixel along one axis, each cell's share in it. None beyond what the encoder saw. */
function shares(pixels, cells, start, end) {
  return Array.from({ length: pixels }, (_, pixel) => {
    const place = (((pixel + 0.5) / pixels - start) / (end - start)) * cells;
    const bell = Array.from({ length: cells }, (_, cell) =>
      Math.exp(-(((cell + 0.5 - place) / BLUR_IN_CELLS) ** 2) / 2),
    );
    const total = bell.reduce((sum, value) => sum + value);
    return bell.map((value) => (place < 0 || place > cells ? 0 : value / total));
  });
}

const mix = (weights, values) =>
  weights.reduce((sum, weight, cell) => sum + weight * values[cell], 0);

export function shade(canvas, map, [left, top, right, bottom], side) {
  const columns = shares(side, map.length, left, right).map((across) =>
    map.map((row) => mix(across, row)),
  );
  const weights = shares(side, map.length, top, bottom).flatMap((down) =>
    columns.map((column) => mix(down, column)),
  );
  const most = weights.reduce((a, b) => Math.max(a, b));
  const image = new ImageData(side, side);
  // The power keeps lesser weights visible beside a sharp peak.
  weights.forEach((weight, pixel) =>
    image.data.set([...SHADE, 255 * DARKEST * (1 - (weight / most) ** 0.7)], 4 * pixel),
  );
  canvas.width = canvas.height = side;
  canvas.getContext("2d").putImageData(image, 0, 0);
}

/** A small copy of the picture, shaded. */
export function thumbnail(picture, map, box) {
  const [small, shading] = [document.createElement("canvas"), document.createElement("canvas")];
  const scale = 160 / Math.max(picture.width, picture.height);
  [small.width, small.height] = [picture.width, picture.height].map((side) =>
    Math.ceil(side * scale),
  );
  shade(shading, map, box, 40);
  const context = small.getContext("2d");
  context.imageSmoothingQuality = "high";
  for (const layer of [picture, shading]) context.drawImage(layer, 0, 0, small.width, small.height);
  return small;
}
