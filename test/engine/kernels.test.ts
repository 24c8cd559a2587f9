import { crc32 } from "node:zlib";
import { getFloat16, setFloat16 } from "@petamoriken/float16";
import fc from "fast-check";
import { afterEach, describe, expect, it, vi } from "vitest";
import { combineCrc, shiftCrc } from "../../src/engine/crc-combine.ts";
import { isQuantizing } from "../../src/engine/kernels/cast.ts";
import { canCast, createKernels } from "../../src/engine/kernels/index.ts";
import { createPlainKernels } from "../../src/engine/kernels/plain.ts";
import { createWasmKernels } from "../../src/engine/kernels/wasm.ts";
import { DTYPES, FLOAT_DTYPES, itemSize } from "../../src/tensor/dtype.ts";

const check = (property, numRuns = 200) => fc.assert(property, { seed: 1, numRuns });
const upTo = (max) => fc.noBias(fc.nat(max));
const same = (a, b) => Buffer.compare(a, b) === 0;
const hex = (bytes) => Buffer.from(bytes).reverse().toString("hex");
const unhex = (text) => Buffer.from(text, "hex").reverse();
const viewOf = (bytes) => new DataView(bytes.buffer, bytes.byteOffset, bytes.length);

const NOISE = new Uint8Array(3 * 2 ** 20 + 5);
for (let i = 0, state = 1; i < NOISE.length; i++) {
  state = (Math.imul(state, 1664525) + 1013904223) | 0;
  NOISE[i] = state >>> 24;
}
const FLOAT8_DTYPES = DTYPES.filter((dtype) => dtype.startsWith("float8"));
const CASTS = [...FLOAT_DTYPES, ...FLOAT8_DTYPES].flatMap((from) => FLOAT_DTYPES.map((to) => [from, to]));
const EVERY_BYTE = Uint8Array.from({ length: 256 }, (_, byte) => byte);
const EVERY_HALF = new Uint8Array(Uint16Array.from({ length: 65536 }, (_, bits) => bits).buffer);

/** Each finite value of both 16-bit types is among these, with the ties between them and the ties' neighbours. */
const AROUND_TIES = new Uint32Array(3 * 2 ** 16 + 3 * 2 ** 18).map((_, i) => {
  const step = Math.floor(i / 3);
  const tie = step < 2 ** 16 ? (step << 16) + 0x8000 : (100 << 23) + ((step - 2 ** 16) << 12);
  return tie + (i % 3) - 1;
});

const wasm = createWasmKernels(2 ** 23);
const plain = createPlainKernels(2 ** 23);

function convert(kernels, conversion, from, to, input) {
  const count = input.length / itemSize(from);
  kernels.arena.set(input);
  kernels.convert(conversion, from, to, input.length, 0, count);
  return kernels.arena.slice(input.length, input.length + count * itemSize(to));
}

describe.each([
  ["WebAssembly", createWasmKernels, wasm],
  ["plain", createPlainKernels, plain],
])("%s kernels", (_name, create, kernels) => {
  it("computes zlib's CRC-32 at any length and alignment, and leaves the arena alone", () => {
    const { arena, crc32: ours } = create(NOISE.length);
    arena.set(NOISE);
    const agrees = (at, length) => ours(at, length) === crc32(NOISE.subarray(at, at + length));
    for (let length = 0; length < 70_000; length += length < 1100 ? 1 : 16) {
      if (!agrees(length % 17, length)) expect.fail(`wrong for ${length} bytes`);
    }
    check(fc.property(upTo(64), upTo(NOISE.length - 64), agrees), 20);
    expect(agrees(0, NOISE.length)).toBe(true);
    expect(same(arena, NOISE)).toBe(true);
  });

  const HALF = 2 ** 17;
  const small = create(2 * HALF);

  function copiesLikeALoop(target, source, run, rows, targetRow, sourceRow, columns, targetColumn, sourceColumn) {
    const expected = NOISE.slice(0, 2 * HALF);
    small.arena.set(expected);
    for (let row = 0; row < rows; row++) {
      for (let column = 0; column < columns; column++) {
        const to = target + row * targetRow + column * targetColumn;
        const from = source + row * sourceRow + column * sourceColumn;
        for (let byte = 0; byte < run; byte++) expected[to + byte] = NOISE[from + byte];
      }
    }
    small.copyGrid(target, source, run, rows, targetRow, sourceRow, columns, targetColumn, sourceColumn);
    return same(small.arena, expected);
  }

  it("spreads packed runs out while it takes their CRC-32", () => {
    const run = fc.oneof(
      upTo(70),
      upTo(20).map((n) => 16 * n),
      fc.constantFrom(608, 1024, 15_168, 30_000),
    );
    const spread = (target, source, length, wanted, gap) => {
      const [rows, stride] = [Math.min(wanted, Math.floor((HALF - 64) / (length + gap + 1))), length + gap];
      const expected = NOISE.slice(0, 2 * HALF);
      small.arena.set(expected);
      for (let row = 0; row < rows; row++)
        expected.set(NOISE.subarray(source + row * length, source + (row + 1) * length), HALF + target + row * stride);
      const crc = small.spreadWithCrc32(HALF + target, source, length, rows, stride);
      return crc === crc32(NOISE.subarray(source, source + rows * length)) && same(small.arena, expected);
    };
    check(fc.property(upTo(63), upTo(63), run, fc.oneof(upTo(8), upTo(2000)), upTo(40), spread), 400);
  });

  it("copies grids of runs, and nothing else", () => {
    const gap = fc.oneof(fc.constant(0), upTo(20));
    const grid = fc.record({
      target: upTo(63),
      source: upTo(63),
      run: fc.oneof(upTo(9), upTo(70), upTo(600)),
      rows: upTo(12),
      columns: upTo(12),
      rowGap: gap,
      columnGap: gap,
      sourceRow: fc.oneof(fc.constant(0), upTo(2000)),
      sourceColumn: fc.oneof(fc.constantFrom(0, "packed"), upTo(700)),
    });
    check(
      fc.property(grid, ({ target, source, run, rows, columns, rowGap, columnGap, sourceRow, sourceColumn }) => {
        const column = run + columnGap;
        const row = columns * column + rowGap;
        const step = sourceColumn === "packed" ? run : sourceColumn;
        return copiesLikeALoop(HALF + target, source, run, rows, row, sourceRow, columns, column, step);
      }),
      800,
    );
  });

  it.each([1, 2, 3, 4, 8, 16])("transposes elements of %i bytes, with the axes in either order", (size) => {
    const shape = fc.tuple(upTo(size > 4 ? 40 : 150), upTo(40), upTo(9), upTo(9));
    check(
      fc.property(upTo(63), upTo(63), shape, (target, source, [lines, width, targetGap, sourceGap]) => {
        const toLine = lines * size + targetGap;
        const fromLine = width * size + sourceGap;
        return (
          copiesLikeALoop(HALF + target, source, size, lines, size, fromLine, width, toLine, size) &&
          copiesLikeALoop(HALF + target, source, size, width, toLine, size, lines, size, fromLine)
        );
      }),
      60,
    );
  });

  it.each([
    ["bfloat16", "float16", 65280, 65536],
    ["float32", "float16", 65519.99609375, 65520],
    ["float64", "float16", 65519, 1e300],
    ["float32", "bfloat16", 2 ** 127, 2 ** 128 - 2 ** 119],
    ["float64", "bfloat16", 2 ** 127, 2 ** 128],
    ["float64", "float32", 2 ** 128 - 2 ** 104, 2 ** 128 - 2 ** 103],
  ])("reports the finite %s that becomes infinite in %s, wherever it lies", (from, to, fits, tooLarge) => {
    const overflowOf = (values) => {
      const wide = new Uint8Array(Float64Array.from(values).buffer);
      small.arena.set(from === "float64" ? wide : convert(plain, "cast", "float64", from, wide));
      return small.convert("cast", from, to, HALF, 0, values.length);
    };
    const finite = Array(1043).fill(fits);
    for (const at of [0, 5, 1023, 1039, 1042]) {
      expect(overflowOf(finite.with(at, tooLarge))).toBe(tooLarge);
      expect(overflowOf(finite.with(1, Number.NaN).with(at, -tooLarge))).toBe(-tooLarge);
      expect(overflowOf(finite.with(at, Number.NEGATIVE_INFINITY))).toBeUndefined();
    }
  });

  it.each([
    [0x7f800000, [0, 0, 0x80, 0xff], [0xff, 0xff, 0x7f, 0xff]],
    [0x7c007c00, [0, 0x7c], [0xff, 0xfb]],
    [0x7f7f7f7f, [0x7f], [0xfe]],
  ])("finds a full exponent under the mask %i, in any element and only among its words", (mask, full, largest) => {
    const [at, words] = [3, 37];
    for (let place = 0; place < 4 * words + 8; place += full.length) {
      Buffer.from(small.arena.buffer, small.arena.byteOffset + at, 4 * words + 8).fill(Buffer.from(largest));
      small.arena.set(full, at + place);
      expect(small.hasFullExponent(at, words, mask)).toBe(place < 4 * words);
    }
  });

  it("reports the one 8-bit float that can overflow", () => {
    small.arena.set(EVERY_BYTE);
    const overflows = FLOAT8_DTYPES.map((from) => [from, small.convert("cast", from, "float16", HALF, 0, 256)]);
    expect(overflows.filter(([, value]) => value)).toEqual([["float8_e8m0fnu", 65536]]);
  });

  it("casts at any alignment and count, and writes nothing else", () => {
    check(
      fc.property(fc.constantFrom(...CASTS), upTo(63), upTo(63), upTo(70), ([from, to], target, source, count) => {
        const expected = NOISE.slice(0, 2048);
        small.arena.set(expected);
        const input = NOISE.subarray(source, source + count * itemSize(from));
        expected.set(convert(plain, "cast", from, to, input), 1024 + target);
        small.convert("cast", from, to, 1024 + target, source, count);
        return same(small.arena.subarray(0, 2048), expected);
      }),
      800,
    );
  });

  // The results are torch 2.13's.
  it.each([
    ["float32", "ffa55555", "ff2a", "ffff", "ffa55555", "fffcaaaaa0000000"],
    ["float32", "7f800001", "7e00", "ffff", "7f800001", "7ff8000020000000"],
    ["float16", "fd55", "fd55", "7fc0", "ffeaa000", "fffd540000000000"],
    ["bfloat16", "ffa5", "ff28", "ffa5", "ffa50000", "fffca00000000000"],
    ["float64", "7ff8123456789abc", "7e04", "ffff", "7fc091a2", "7ff8123456789abc"],
    ["float64", "3ff0020000000001", "3c00", "3f80", "3f801000", "3ff0020000000001"],
    ["float64", "3ff0100000000001", "3c04", "3f80", "3f808000", "3ff0100000000001"],
    ["float8_e4m3fn", "ff", "ff80", "7fc0", "fff00000", "fffe000000000000"],
    ["float8_e4m3fnuz", "80", "7e00", "7fc0", "7f800001", "7ff8000020000000"],
    ["float8_e5m2", "7d", "7f00", "7fc0", "7fe00000", "7ffc000000000000"],
    ["float8_e5m2fnuz", "80", "7e00", "7fc0", "7f800001", "7ff8000020000000"],
    ["float8_e8m0fnu", "00", "0000", "0040", "00400000", "3800000000000000"],
    ["float8_e8m0fnu", "ff", "7e00", "7fc0", "7f800001", "7ff8000020000000"],
  ])("casts the %s %s as torch does", (from, bits, ...results) => {
    expect(FLOAT_DTYPES.map((to) => hex(convert(kernels, "cast", from, to, unhex(bits))))).toEqual(results);
  });

  it.each([
    ["float8_e4m3fn", [0x01, 0x38, 0x7e, 0xc4], [2 ** -9, 1, 448, -3]],
    ["float8_e4m3fnuz", [0x01, 0x40, 0x7f, 0xcc], [2 ** -10, 1, 240, -3]],
    ["float8_e5m2", [0x01, 0x3c, 0x7b, 0xfc], [2 ** -16, 1, 57344, -Infinity]],
    ["float8_e5m2fnuz", [0x01, 0x40, 0x7f, 0xc6], [2 ** -17, 1, 57344, -3]],
    ["float8_e8m0fnu", [0x00, 0x7f, 0xfe], [2 ** -127, 1, 2 ** 127]],
  ])("knows the range of %s", (from, bytes, values) => {
    expect([...new Float64Array(convert(kernels, "cast", from, "float64", bytes).buffer)]).toEqual(values);
  });

  it.each([
    ["swap-bytes", "uint8", "0102", "0102"],
    ["swap-bytes", "bfloat16", "01020304", "02010403"],
    ["swap-bytes", "int64", "0102030405060708", "0807060504030201"],
    ["swap-bytes", "complex64", "0102030405060708", "0403020108070605"],
    ["negate", "float16", "3c008000", "bc000000"],
    ["negate", "complex32", "3c00c000", "bc004000"],
    ["negate", "int16", "000001008000ffff", "0000ff0080000001"],
    ["negate", "int64", "0000000100000000", "ffffffff00000000"],
    ["conjugate", "complex32", "3c00c000", "bc00c000"],
    ["conjugate", "float32", "3f800000", "3f800000"],
  ])("can %s %s", (conversion, dtype, before, after) => {
    expect(hex(convert(kernels, conversion, dtype, dtype, unhex(before)))).toBe(after);
  });

  it("refuses just the casts that canCast rules out, and to negate a bool", () => {
    for (const from of DTYPES) {
      for (const to of DTYPES) {
        const cast = () => kernels.convert("cast", from, to, 64, 0, 1);
        if (canCast(from, to) || isQuantizing(from, to)) cast();
        else expect(cast).toThrow(`${from} cannot be cast to ${to}`);
      }
    }
    expect(CASTS.every(([from, to]) => canCast(from, to))).toBe(true);
    expect(canCast("int32", "float32") || canCast("float32", "float8_e5m2")).toBe(false);
    expect(() => kernels.convert("negate", "bool", "bool", 64, 0, 1)).toThrow("cannot be negated");
  });
});

describe("rounding", () => {
  const floats = new Float32Array(AROUND_TIES.buffer);
  const floatBytes = new Uint8Array(AROUND_TIES.buffer);

  it.each(CASTS)("from %s to %s is the same in both kernels", (from, to) => {
    const noise = NOISE.subarray(0, 2 ** 18);
    const inputs = {
      1: [EVERY_BYTE],
      2: [EVERY_HALF],
      4: to === "float64" ? [noise] : [noise, floatBytes],
      8: [noise],
    };
    for (const input of inputs[itemSize(from)]) {
      expect(same(convert(wasm, "cast", from, to, input), convert(plain, "cast", from, to, input))).toBe(true);
    }
  });

  it("to and from float16 agrees with an independent implementation", () => {
    const halves = new Uint16Array(convert(wasm, "cast", "float32", "float16", floatBytes).buffer);
    const scratch = new DataView(new ArrayBuffer(2));
    const isWrong = (value, i) => {
      setFloat16(scratch, 0, value);
      return !Number.isNaN(value) && halves[i] !== scratch.getUint16(0);
    };
    expect(floats.findIndex(isWrong)).toBe(-1);

    const widened = new Float32Array(convert(wasm, "cast", "float16", "float32", EVERY_HALF).buffer);
    const view = viewOf(EVERY_HALF);
    expect(widened.findIndex((value, i) => !Object.is(value, getFloat16(view, 2 * i, true)))).toBe(-1);
  });

  it("to bfloat16 goes to the nearest, and from a tie to the even one", () => {
    const halves = new Uint16Array(convert(wasm, "cast", "float32", "bfloat16", floatBytes).buffer);
    const isWrong = (bits, i) => {
      const [kept, lost] = [bits >>> 16, bits & 0xffff];
      const up = lost > 0x8000 || (lost === 0x8000 && kept % 2 === 1);
      return !Number.isNaN(floats[i]) && halves[i] !== (up ? kept + 1 : kept);
    };
    expect(AROUND_TIES.findIndex(isWrong)).toBe(-1);
  });
});

describe("createKernels", () => {
  afterEach(() => vi.unstubAllGlobals());

  it.each([0, 1, 65536, 100_001])("makes an aligned arena of %i bytes in WebAssembly's memory", (size) => {
    const { arena } = createKernels(size);
    expect([arena.length, arena.byteOffset % 64]).toEqual([size, 0]);
    expect(arena.buffer.byteLength).toBeGreaterThan(size);
  });

  it("works without WebAssembly", () => {
    vi.stubGlobal("WebAssembly", undefined);
    const kernels = createKernels(9);
    kernels.arena.set(Buffer.from("123456789"));
    expect(kernels.crc32(0, 9)).toBe(0xcbf43926);
  });
});

describe("combining CRCs", () => {
  const crcOf = (start, end) => crc32(NOISE.subarray(start, end));

  it("gives the CRC of the whole from those of its parts", () => {
    check(
      fc.property(fc.nat(70_000), fc.nat(70_000), fc.nat(70_000), (a, b, c) => {
        const [first, second, third] = [crcOf(0, a), crcOf(a, a + b), crcOf(a + b, a + b + c)];
        expect(combineCrc(first, second, b)).toBe(crcOf(0, a + b));
        expect((shiftCrc(first, b + c) ^ shiftCrc(second, c) ^ shiftCrc(third, 0)) >>> 0).toBe(crcOf(0, a + b + c));
      }),
    );
  });

  it("shifts by up to 2^53 bytes", () => {
    // The polynomial is primitive, so shifts repeat with this period.
    const period = 2 ** 32 - 1;
    const length = upTo(2 ** 21 - 1).map((turns) => turns * period);
    check(
      fc.property(upTo(2 ** 31 - 1), length, upTo(70_000), (crc, far, near) => {
        return shiftCrc(crc, far + near) === shiftCrc(crc, near);
      }),
    );
    expect(shiftCrc(1, 2 ** 53)).toBe(shiftCrc(1, 2 ** 53 % period));
  });
});
