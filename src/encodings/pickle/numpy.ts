// Reads numpy's arrays and scalars out of the records that pickles hold for them.
import { MAX_AXES } from "../../limits.ts";
import { isShape, rowMajorStrides, type Shape, volume } from "../../tensor/box.ts";
import { type DType, itemSize } from "../../tensor/dtype.ts";
import { itemsOf, objectOf, PyObject, type PyValue } from "./values.ts";

export const NUMPY_DTYPES: ReadonlyMap<string, DType> = new Map([
  ["b1", "bool"],
  ["u1", "uint8"],
  ["i1", "int8"],
  ["u2", "uint16"],
  ["i2", "int16"],
  ["u4", "uint32"],
  ["i4", "int32"],
  ["u8", "uint64"],
  ["i8", "int64"],
  ["f2", "float16"],
  ["f4", "float32"],
  ["f8", "float64"],
  ["c8", "complex64"],
  ["c16", "complex128"],
]);

export interface NumpyArray {
  readonly dtype: DType;
  readonly shape: Shape;
  /** In elements. */
  readonly strides: Shape;
  readonly bigEndian: boolean;
  /** What the pickle has for the elements: usually bytes. */
  readonly payload: PyValue;
}

/** A numeric array or scalar, from numpy 1 or 2 and any protocol. A scalar has an empty shape. */
export function numpyArrayOf(value: PyValue | undefined): NumpyArray | undefined {
  if (!(value instanceof PyObject)) return undefined;
  const { args } = value;
  switch (/^numpy\._?core\.(.*)/.exec(value.type)?.[1]) {
    case "multiarray.scalar":
      return describe(args[0], [], false, args[1]);
    case "numeric._frombuffer":
      // A fifth argument orders the axes in some other way.
      return args.length === 4 ? describe(args[1], itemsOf(args[2]), args[3] === "F", args[0]) : undefined;
    case "multiarray._reconstruct": {
      const [, shape, dtype, fortran, payload] = itemsOf(value.state) ?? [];
      return describe(dtype, itemsOf(shape), fortran === true, payload);
    }
    default:
      return undefined;
  }
}

function describe(
  type: PyValue | undefined,
  shape: unknown,
  fortran: boolean,
  data: PyValue | undefined,
): NumpyArray | undefined {
  const record = objectOf(type, "numpy.dtype");
  const dtype = NUMPY_DTYPES.get(record?.args[0] as string);
  if (!dtype || !isShape(shape) || shape.length > MAX_AXES || data === undefined) return undefined;
  const payload = objectOf(data, "builtins.bytearray")?.args[0] ?? data;
  if (payload instanceof Uint8Array && payload.length !== volume(shape) * itemSize(dtype)) return undefined;
  const strides = fortran ? rowMajorStrides(shape.toReversed()).reverse() : rowMajorStrides(shape);
  return { dtype, shape, strides, bigEndian: itemsOf(record?.state)?.[1] === ">", payload };
}
