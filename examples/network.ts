// A network with one hidden layer that learns a fixed nonlinear function. It knows nothing of ranks or checkpoints.

const [INPUTS, HIDDEN, OUTPUTS] = [8, 33, 3];

export const SHAPES = {
  "hidden.weight": [HIDDEN, INPUTS],
  "hidden.bias": [HIDDEN],
  "output.weight": [OUTPUTS, HIDDEN],
  "output.bias": [OUTPUTS],
};

export type Name = keyof typeof SHAPES;
export type Weights = Record<Name, Float32Array>;
export type Gradients = Record<Name, Float64Array>;

export const NAMES = Object.keys(SHAPES) as Name[];

export const lengthOf = (name: Name): number => SHAPES[name].reduce((a, b) => a * b);

export function forEachParameter<T>(make: (name: Name, index: number) => T): Record<Name, T> {
  return Object.fromEntries(NAMES.map((name, index) => [name, make(name, index)])) as Record<Name, T>;
}

/** A number in [-1, 1) that depends only on its arguments, so that any rank can make any sample. */
function noise(stream: number, index: number): number {
  let bits = Math.imul(stream + 1, 0x9e3779b1) ^ Math.imul(index + 1, 0x85ebca6b);
  for (const factor of [0x7feb352d, 0x846ca68b]) bits = Math.imul(bits ^ (bits >>> 16), factor);
  return ((bits ^ (bits >>> 16)) >>> 0) / 2 ** 31 - 1;
}

export function initialWeights(): Weights {
  return forEachParameter((name, stream) =>
    Float32Array.from({ length: lengthOf(name) }, (_, index) => 0.3 * noise(stream, index)),
  );
}

export function sample(index: number): { input: number[]; target: number[] } {
  const input = Array.from({ length: INPUTS }, (_, axis) => noise(100 + axis, index));
  const target = Array.from({ length: OUTPUTS }, (_, row) =>
    Math.sin(input.reduce((sum, value, axis) => sum + value * noise(200 + row, axis), 0)),
  );
  return { input, target };
}

function linear(weight: Float32Array, bias: Float32Array, input: number[]): number[] {
  return Array.from(bias, (start, row) =>
    input.reduce((sum, value, column) => sum + value * weight[row * input.length + column], start),
  );
}

/** Adds a linear layer's gradients, given those of its output. */
function accumulate(weight: Float64Array, bias: Float64Array, input: number[], upstream: number[]): void {
  for (const [row, slope] of upstream.entries()) {
    bias[row] += slope;
    for (const [column, value] of input.entries()) weight[row * input.length + column] += slope * value;
  }
}

/** The squared error and its gradients, summed over `count` samples from `first`. */
export function backpropagate(weights: Weights, first: number, count: number): { loss: number; gradients: Gradients } {
  const gradients = forEachParameter((name) => new Float64Array(lengthOf(name)));
  let loss = 0;
  for (let index = first; index < first + count; index++) {
    const { input, target } = sample(index);
    const hidden = linear(weights["hidden.weight"], weights["hidden.bias"], input).map(Math.tanh);
    const errors = linear(weights["output.weight"], weights["output.bias"], hidden).map((it, row) => it - target[row]);
    for (const error of errors) loss += error ** 2;

    const outputSlopes = errors.map((error) => 2 * error);
    const hiddenSlopes = hidden.map(
      (value, unit) =>
        (1 - value ** 2) *
        outputSlopes.reduce((sum, slope, row) => sum + slope * weights["output.weight"][row * HIDDEN + unit], 0),
    );
    accumulate(gradients["output.weight"], gradients["output.bias"], hidden, outputSlopes);
    accumulate(gradients["hidden.weight"], gradients["hidden.bias"], input, hiddenSlopes);
  }
  return { loss, gradients };
}
