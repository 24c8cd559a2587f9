// Looks inside DCP items. Each is a torch.save archive, perhaps compressed, or a tensor of a safetensors image.
import { getOrInsert, groupBy } from "../../collections.ts";
import { limiter, mapConcurrently, REQUESTS_IN_FLIGHT } from "../../concurrency.ts";
import type { PyValue } from "../../encodings/pickle/values.ts";
import { SHORT_TAIL } from "../../encodings/zip/read.ts";
import { CENTRAL_HEADER, startsAsZip } from "../../encodings/zip/records.ts";
import { RestitchError, withDetails } from "../../errors.ts";
import { FREE_DECODED_BYTES, MAX_COMPRESSION_RATIO } from "../../limits.ts";
import { repr } from "../../state/repr.ts";
import { readRange, wholeRange, withHeldRanges } from "../../storage/bytes.ts";
import { measureDecoded } from "../../storage/decoded.ts";
import { whileOpen } from "../../storage/open-file.ts";
import { formatShape, sameShape, volume } from "../../tensor/box.ts";
import { itemSize } from "../../tensor/dtype.ts";
import type { ByteRange, ByteSource, PackedSource, Unpacker, View } from "../../tensor/source.ts";
import { piecesIn, Tensor } from "../../tensor/tensor.ts";
import { readSafetensors, type Safetensors, startsAsSafetensors } from "../safetensors/read.ts";
import { readTorchArchive, type TorchArchive } from "../torch/read.ts";
import { unreadSubclass } from "../torch/tensors.ts";
import { HEAD_BYTES, type ItemEnds, WINDOW_BYTES, type Window, windowsOver } from "./item-windows.ts";

/** What one parsed item says about every other that has the same length and begins with the same bytes. */
interface Template {
  readonly head: Buffer;
  readonly tensor: Tensor;
  readonly dataLength: number;
  readonly crcAt: number;
}

export class ItemReader implements Unpacker {
  readonly #check: boolean;
  readonly #compressed: boolean;
  readonly #templates = new Map<number, Template>();
  readonly #images = new Map<ByteSource, Map<number, Promise<Safetensors>>>();

  constructor({ check, compressed }: { check: boolean; compressed: boolean }) {
    this.#check = check;
    this.#compressed = compressed;
  }

  /** The value of an object item. `held` is its file, kept open. */
  async readValue(item: ByteRange, held: ByteSource): Promise<PyValue> {
    if (this.#compressed) return (await this.#readCompressed(item)).value;
    const length = Math.min(item.length, WINDOW_BYTES);
    const headers = withHeldRanges(held, [[item.position, await readRange(held, item.position, length)]]);
    return (await readTorchArchive(item, { check: this.#check, headers })).value;
  }

  async unpack(sources: readonly PackedSource[]): Promise<void> {
    const spare: Buffer[] = [];
    const [windowInTurn, readInTurn] = [limiter(REQUESTS_IN_FLIGHT), limiter(REQUESTS_IN_FLIGHT)];
    const unpackWindow = async ({ spans, items }: Window, held: ByteSource): Promise<void> => {
      const buffer = spare.pop() ?? Buffer.allocUnsafe(WINDOW_BYTES);
      const parts = spans.map(({ position, length, at }) => [position, buffer.subarray(at, at + length)] as const);
      if (!this.#compressed) {
        await mapConcurrently(parts, ([position, into]) => readInTurn(() => held.read(into, position)));
      }
      for (const ends of items) {
        ends.item.content =
          this.#byTemplate(ends, buffer) ?? (await this.#parseOrDamaged(ends.item, withHeldRanges(held, parts)));
      }
      spare.push(buffer);
    };
    await mapConcurrently([...groupBy(sources, ({ bytes }) => bytes)], ([bytes, items]) =>
      whileOpen(bytes, (held) =>
        mapConcurrently(windowsOver(items), (window) => windowInTurn(() => unpackWindow(window, held))),
      ),
    );
  }

  async #parseOrDamaged(item: PackedSource, headers: ByteSource): Promise<View> {
    try {
      return await this.#parse(item, headers);
    } catch (cause) {
      const error = withDetails(cause, { file: item.bytes.name, tensor: item.name });
      if (!(error instanceof RestitchError) || error.code === "io") throw error;
      return { source: { kind: "damaged", dtype: item.dtype, error }, start: 0, strides: item.shape.map(() => 0) };
    }
  }

  /** Most items differ from an earlier one only in their data and its CRC, and need no parsing. */
  #byTemplate({ item, headAt, endAt }: ItemEnds, window: Buffer): View | undefined {
    const template = this.#templates.get(item.length);
    if (!template || template.tensor.dtype !== item.dtype || !sameShape(template.tensor.shape, item.shape))
      return undefined;
    const dataAt = template.head.length;
    const crcAt = endAt - item.length + template.crcAt;
    if (window.readUInt32LE(crcAt - CENTRAL_HEADER.crcAt) !== CENTRAL_HEADER.signature) return undefined;
    if (window.compare(template.head, 0, dataAt, headAt, headAt + dataAt) !== 0) return undefined;
    const { start, strides } = piecesIn(template.tensor)[0];
    const crc = window.readUInt32LE(crcAt) || undefined;
    const { dtype, bytes } = item;
    return {
      source: { kind: "stored", dtype, bytes, position: item.position + dataAt, length: template.dataLength, crc },
      start,
      strides,
    };
  }

  async #parse(item: PackedSource, headers: ByteSource): Promise<View> {
    if (this.#compressed)
      return viewOf((await this.#readCompressed(item, volume(item.shape) * itemSize(item.dtype))).value, item);
    const start = await readRange(headers, item.position, 9);
    if (!startsAsZip(start)) {
      if (startsAsSafetensors(start)) return viewOf((await this.#image(item)).tensors.get(item.name) ?? null, item);
      throw new RestitchError("damaged", `no item begins at byte ${item.position}, where the index says one does`, {
        hint: "The file may be from another save",
      });
    }
    const { value, records } = await readTorchArchive(item, { check: this.#check, headers });
    const view = viewOf(value, item);
    const { source } = view;
    const record = records.get("data/0");
    if (source.kind !== "stored" || source.bytes !== item.bytes || !record) return view;
    // The head proves another item alike only if it holds everything that the data's meaning depends on.
    const dataAt = source.position - item.position;
    const isInHead = (name: string): boolean => (records.get(name)?.headerAt ?? 0) < dataAt;
    const isInEnds = dataAt <= HEAD_BYTES && item.length - (record.crcAt - CENTRAL_HEADER.crcAt) <= SHORT_TAIL;
    if (isInEnds && ["data.pkl", "byteorder", "data/0"].every(isInHead) && !records.has("data/1")) {
      const head = await readRange(headers, item.position, dataAt);
      this.#templates.set(item.length, {
        head,
        tensor: value as Tensor,
        dataLength: source.length,
        crcAt: record.crcAt,
      });
    }
    return view;
  }

  async #readCompressed(item: ByteRange, declared = 0): Promise<TorchArchive> {
    const limit = declared + Math.max(FREE_DECODED_BYTES, MAX_COMPRESSION_RATIO * item.length);
    const { bytes, ends } = await measureDecoded(item, "zstd", limit);
    return readTorchArchive(wholeRange(bytes), { check: this.#check, headers: ends });
  }

  /** Every tensor of an image has the image's start as its position. */
  #image({ bytes, position }: ByteRange): Promise<Safetensors> {
    const inFile = getOrInsert(this.#images, bytes, () => new Map());
    return getOrInsert(inFile, position, () => readSafetensors(bytes, position));
  }
}

function viewOf(value: PyValue, { dtype, shape, position }: PackedSource): View {
  if (value instanceof Tensor && value.dtype === dtype && sameShape(value.shape, shape)) return piecesIn(value)[0];
  const refusal = unreadSubclass(value);
  if (refusal) throw refusal;
  const reason = `the item at byte ${position} holds ${repr(value)}, and the index says <${dtype} ${formatShape(shape)}>`;
  throw new RestitchError("damaged", reason, { hint: "The file may be from another save" });
}
