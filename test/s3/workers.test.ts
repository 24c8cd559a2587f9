// Large jobs, and those with worker threads, repeat a request that succeeded, and fall back on the storage's own reads.
import fs from "node:fs";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { Thread } from "../../src/engine/threads.ts";
import { convert } from "../../src/index.ts";
import { send, serve } from "../hub/server.ts";
import { counting, refusal, saveSafetensors } from "../support/checkpoints.ts";
import { scratch } from "../support/scratch.ts";
import { refusal as answer, startMemoryS3 } from "./memory-server.ts";
import { BUCKET, environmentFor } from "./server.ts";

const OPTIONS = { threads: 3, memory: 2 ** 23, sync: false };
let store;

beforeAll(async () => {
  store = await startMemoryS3();
  Object.assign(process.env, environmentFor(store.endpoint));
  // A small job would end before a new worker had started.
  const threads = Thread.borrow(2);
  await Promise.all(threads.map(({ ready }) => ready));
  await Promise.all(threads.map((thread) => thread.giveBack()));
});
afterAll(() => store.stop());

/** A file with no checksums, so that only the answers' headers can show a fault; and what converting it gives. */
async function model(mebibytes = 16) {
  const folder = scratch();
  const file = await saveSafetensors(`${folder}/in.safetensors`, { w: counting([mebibytes * 2 ** 18]) });
  await convert(file, `${folder}/expected.pt`, { sync: false });
  const content = fs.readFileSync(file);
  const converts = async (source, options = OPTIONS) => {
    await convert(source, `${folder}/out.pt`, { ...options, check: false });
    return fs.readFileSync(`${folder}/out.pt`).equals(fs.readFileSync(`${folder}/expected.pt`));
  };
  return { content, converts };
}

const isData = (range) => {
  const [, first, last] = /(\d+)-(\d+)/.exec(range ?? "") ?? [];
  return Number(last) - Number(first) > 2 ** 16;
};

describe("from S3", () => {
  const SOURCE = `s3://${BUCKET}/in.safetensors`;

  async function setUp(intercept, mebibytes = 16) {
    const { content, converts } = await model(mebibytes);
    store.put("in.safetensors", content);
    const attempts = [];
    store.intercept = ({ headers }, act) => {
      if (!isData(headers.range)) return act();
      return intercept(attempts.push(headers["amz-sdk-invocation-id"]), attempts, content) ?? act();
    };
    return { attempts, converts };
  }

  test.each([
    [16, 3],
    [40, 1],
  ])("one signed request serves for all of %d MiB, with threads: %d", async (mebibytes, threads) => {
    const { attempts, converts } = await setUp(() => undefined, mebibytes);
    expect(await converts(SOURCE, { ...OPTIONS, threads })).toBe(true);
    expect([attempts.length > 4, new Set(attempts).size]).toEqual([true, 1]);
  });

  test("a signature that has expired is made again", async () => {
    const { attempts, converts } = await setUp((count, [first, ...others]) =>
      count > 2 && others.at(-1) === first ? answer(403, "RequestTimeTooSkewed") : undefined,
    );
    expect(await converts(SOURCE)).toBe(true);
    expect(new Set(attempts).size).toBeGreaterThan(1);
  });

  test("an object that is replaced under the job fails it", async () => {
    const { converts } = await setUp((count, _, content) => {
      if (count === 3) store.put("in.safetensors", Buffer.from(content).fill(1, 4096));
    });
    expect((await refusal(converts(SOURCE))).reason).toBe("the object changed after it was opened");
  });
});

describe("from a web server", () => {
  async function setUp(fault) {
    const { content, converts } = await model();
    let count = 0;
    const { url } = await serve((request, response) => {
      const isFaulty = isData(request.headers.range) && fault(++count, request, response, content);
      if (!isFaulty) send(request, response, content, { etag: "first" });
    });
    return () => converts(`${url}/in.safetensors`);
  }

  test.each([
    ["is cut", (request, response, content) => send(request, response, content, { etag: "first", limit: 1000 })],
    ["is busy", (_, response) => response.writeHead(503).end()],
    [
      "holds another range",
      ({ headers }, response, content) => {
        const range = headers.range.replace(/\d+/g, (position) => position - 4);
        return send({ headers: { range } }, response, content, { etag: "first" });
      },
    ],
  ])("an answer that %s costs only time", async (_, fault) => {
    const converts = await setUp((count, ...rest) => count === 3 && fault(...rest));
    expect(await converts()).toBe(true);
  });

  test("a file that is replaced under the job fails it", async () => {
    const converts = await setUp((count, ...rest) => count > 2 && send(rest[0], rest[1], rest[2], { etag: "second" }));
    expect((await refusal(converts())).reason).toBe("the file changed after it was opened");
  });
});
