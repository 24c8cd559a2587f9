// Looks inside DCP items. Each is a torch.save archive, perhaps compressed, or a tensor of a safetensors image.
import { mapConcurrently } from "../../concurrency.ts";
import type { PyValue } from "../../encodings/pickle/values.ts";
import { SHORT_TAIL } from "../../encodings/zip/read.ts";
import { CENTRAL_HEADER, startsAsZip } from "../../encodings/zip/records.ts";
import { RestitchError, withDetails } from "../../errors.ts";
import { FREE_DECODED_BYTES, MAX_COMPRESSION_RATIO } from "../../limits.ts";
import { repr } from "../../state/repr.ts";
import { mergeRanges, readRange, type Span, wholeRange, withHeldRanges } from "../../storage/bytes.ts";
import { measureDecoded } from "../../storage/decoded.ts";
import { formatShape, sameShape, volume } from "../../tensor/box.ts";
import { itemSize } from "../../tensor/dtype.ts";
import type { ByteRange, ByteSource, PackedSource, Unpacker, View } from "../../tensor/source.ts";
import { piecesIn, Tensor } from "../../tensor/tensor.ts";
import { readSafetensors, type Safetensors, startsAsSafetensors } from "../safetensors/read.ts";
import { readTorchArchive, type TorchArchive } from "../torch/read.ts";

/** Enough for the headers and the pickle that come before a chunk's data. */
const HEAD_BYTES = 1024;
/** Neighbouring items up to this size are read together, whole. Of larger ones only the two ends are read. */
const SMALL_ITEM_BYTES = 2 ** 14;
const WINDOW_BYTES = 2 ** 18;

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

  /** The value of an object item. */
  async readValue(item: ByteRange): Promise<PyValue> {
    if (this.#compressed) return (await this.#readCompressed(item)).value;
    const length = Math.min(item.length, WINDOW_BYTES);
    const headers = withHeldRanges(item.bytes, [[item.position, await readRange(item.bytes, item.position, length)]]);
    return (await readTorchArchive(item, { check: this.#check, headers })).value;
  }

  async unpack(sources: readonly PackedSource[]): Promise<void> {
    const small = sources.filter(({ length }) => length <= SMALL_ITEM_BYTES);
    const large = sources.filter(({ length }) => length > SMALL_ITEM_BYTES);
    const spans = [
      ...mergeRanges(small, WINDOW_BYTES, (bytes) => bytes.cheapGap ?? 0),
      ...large.map((source) => ({ ...source, members: [source] })),
    ];
    const spare: Buffer[] = [];
    const isLocal = sources.every(({ bytes }) => bytes.address);
    await mapConcurrently(
      spans,
      async (span) => {
        const window = spare.pop() ?? Buffer.allocUnsafe(WINDOW_BYTES);
        await this.#unpackSpan(span, window);
        spare.push(window);
      },
      isLocal ? 1 : undefined,
    );
  }

  async #unpackSpan({ bytes, position, length, members }: Span<PackedSource>, window: Buffer): Promise<void> {
    const isWhole = members[0].length <= SMALL_ITEM_BYTES;
    const head = window.subarray(0, isWhole ? length : HEAD_BYTES);
    const tail = isWhole ? head : window.subarray(HEAD_BYTES, HEAD_BYTES + SHORT_TAIL);
    const tailAt = position + length - tail.length;
    if (!this.#compressed) await Promise.all([bytes.read(head, position), isWhole || bytes.read(tail, tailAt)]);
    for (const item of members) {
      try {
        item.content =
          this.#byTemplate(item, head, item.position - position, tail, item.position - tailAt) ??
          (await this.#parse(
            item,
            withHeldRanges(bytes, [
              [position, head],
              [tailAt, tail],
            ]),
          ));
      } catch (cause) {
        const error = withDetails(cause, { file: bytes.name, tensor: item.name });
        if (!(error instanceof RestitchError) || error.code === "io") throw error;
        item.content = {
          source: { kind: "damaged", dtype: item.dtype, error },
          start: 0,
          strides: item.shape.map(() => 0),
        };
      }
    }
  }

  /** Most items differ from an earlier one only in their data and its CRC, and need no parsing. */
  #byTemplate(item: PackedSource, head: Buffer, inHead: number, tail: Buffer, inTail: number): View | undefined {
    const template = this.#templates.get(item.length);
    if (!template || template.tensor.dtype !== item.dtype || !sameShape(template.tensor.shape, item.shape))
      return undefined;
    const dataAt = template.head.length;
    const recordAt = inTail + template.crcAt - CENTRAL_HEADER.crcAt;
    if (recordAt < 0 || tail.readUInt32LE(recordAt) !== CENTRAL_HEADER.signature) return undefined;
    if (head.compare(template.head, 0, dataAt, inHead, inHead + dataAt) !== 0) return undefined;
    const { start, strides } = piecesIn(template.tensor)[0];
    const crc = tail.readUInt32LE(inTail + template.crcAt) || undefined;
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
    if (dataAt <= HEAD_BYTES && ["data.pkl", "byteorder", "data/0"].every(isInHead) && !records.has("data/1")) {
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
    const inFile = this.#images.get(bytes) ?? new Map<number, Promise<Safetensors>>();
    const image = inFile.get(position) ?? readSafetensors(bytes, position);
    this.#images.set(bytes, inFile.set(position, image));
    return image;
  }
}

function viewOf(value: PyValue, { dtype, shape, position }: PackedSource): View {
  if (value instanceof Tensor && value.dtype === dtype && sameShape(value.shape, shape)) return piecesIn(value)[0];
  const reason = `the item at byte ${position} holds ${repr(value)}, and the index says <${dtype} ${formatShape(shape)}>`;
  throw new RestitchError("damaged", reason, { hint: "The file may be from another save" });
}
