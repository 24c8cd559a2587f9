// A failure at each request of an overwrite and of a removal, and stores that differ, on a server with Amazon's rules.
import { createHash } from "node:crypto";
import { afterAll, afterEach, beforeAll, describe, expect, it, vi } from "vitest";
import { Checkpointer, convert, latest, open, prune, verify } from "../../src/index.ts";
import { Place } from "../../src/storage/place.ts";
import { connect } from "../../src/storage/s3/client.ts";
import { s3Storage } from "../../src/storage/s3/storage.ts";
import { counting, refusal, saveSafetensors } from "../support/checkpoints.ts";
import { describeTensors } from "../support/fixtures.ts";
import { scratch } from "../support/scratch.ts";
import { refusal as answer, startMemoryS3 } from "./memory-server.ts";
import { BUCKET, environmentFor } from "./server.ts";

const OUT = `s3://${BUCKET}/out`;
const SHARDED = { to: "hf", maxShardSize: 64 } as const;
let store;

beforeAll(async () => {
  store = await startMemoryS3();
  Object.assign(process.env, environmentFor(store.endpoint));
});
afterAll(() => store.stop());
afterEach(() => {
  vi.unstubAllEnvs();
  restore([]);
});

function restore(objects) {
  store.intercept = undefined;
  store.uploads.clear();
  store.objects.clear();
  for (const [key, object] of objects) store.objects.set(key, object);
}

/** A file of two tensors, whose values depend on `first`. */
async function model(first) {
  const file = `${scratch()}/model.safetensors`;
  await saveSafetensors(file, { a: counting([16], first), b: counting([16], first + 100) });
  return { file, tensors: await describeTensors(file) };
}

const hiddenKeys = () => [...store.objects.keys()].filter((key) => key.includes(".restitch-"));
const isCompletion = ({ method, query }) => method === "POST" && query.has("uploadId");
const isConditional = ({ method, headers }) => method !== "GET" && (headers["if-none-match"] || headers["if-match"]);

/** What becomes of request number `at`, and of those after it. To the store, a killed job is one that sends no more. */
const FAULTS = {
  "an error": (number, at) => number === at,
  "a lost reply": (number, at, act) => number === at && act(),
  "a kill": (number, at) => number >= at,
};

/** Runs `job` from the store's present content, once for each of its requests, and `check` after each run. */
async function atEachRequest(fault, job, check) {
  const before = [...store.objects];
  for (let at = 0; ; at++) {
    restore(before);
    let count = 0;
    store.intercept = ({ method }, act) => {
      // A read changes nothing, so a kill or a lost reply there is like one at the write before it.
      if (fault !== "an error" && ["GET", "HEAD"].includes(method) && (fault !== "a kill" || count <= at)) return;
      return FAULTS[fault](count++, at, act) && answer(400, "InjectedFault");
    };
    const error = await job().then(
      () => undefined,
      (thrown) => thrown,
    );
    store.intercept = undefined;
    if (count <= at) {
      expect([error, at > 5]).toEqual([undefined, true]);
      return;
    }
    if (error) expect(error.name, `request ${at}: ${error.stack}`).toBe("RestitchError");
    await check(error, `request ${at}`);
  }
}

describe.each(Object.keys(FAULTS))("%s at each request", (fault) => {
  const layouts = [
    ["shards by shards", SHARDED, SHARDED],
    ["shards by one file", SHARDED, { to: "hf" }],
    ["one file by one file", { to: "hf" }, { to: "hf" }],
  ] as const;
  it.each(fault === "a kill" ? layouts : [layouts[0]])(
    "of an overwrite of %s leaves the old model or the new",
    async (name, first, second) => {
      const [old, next] = [await model(1), await model(2)];
      await convert(old.file, OUT, first);
      await atEachRequest(
        fault,
        () => convert(next.file, OUT, { ...second, overwrite: true }),
        async (error, where) => {
          const found = await describeTensors(OUT).catch(() => undefined);
          // Only a kill in the commit of several files leaves them unreadable, and then only until the next job.
          if (found || fault !== "a kill" || name === "one file by one file")
            expect(error ? [old.tensors, next.tensors] : [next.tensors], where).toContainEqual(found);
          expect((await refusal(convert(old.file, OUT, { to: "dcp" }))).code, where).toBe("exists");
          // A commit that was recorded is finished, even if it had touched nothing yet.
          expect([found, next.tensors], where).toContainEqual(await describeTensors(OUT));
        },
      );
    },
  );

  it("of a prune leaves the kept step sound, and the next prune finishes", async () => {
    await using checkpointer = new Checkpointer(OUT);
    const weight = { dtype: "float32", shape: [4], data: new Float32Array(4) } as const;
    for (const iteration of [1, 2]) await checkpointer.save({ weight }, { iteration });
    const [kept, gone] = [false, true].map((isOld) =>
      [...store.objects.keys()].filter((key) => key.includes("iter_0000001") === isOld),
    );
    await atEachRequest(
      fault,
      () => prune(OUT, { keep: 1 }),
      async (_, where) => {
        const left = gone.filter((key) => store.objects.has(key));
        if (left.length < gone.length) expect(store.objects.has("out/iter_0000001/.metadata"), where).toBe(false);
        await prune(OUT, { keep: 1 });
        expect(
          [...store.objects.keys()].filter((key) => !key.includes(".restitch-lock.")),
          where,
        ).toEqual(kept);
      },
    );
    expect([(await verify(OUT)).ok, await latest(OUT)]).toMatchObject([true, { iteration: 2 }]);
  });
});

describe("several writers to one path", () => {
  it.each([
    ["different jobs", [1, 2, 3], true],
    ["different jobs, without conditional writes", [1, 2, 3], false],
    ["equal jobs, without conditional writes", [1], false],
  ])("of %s, one wins and the others say exists", async (_, firsts, hasConditions) => {
    const models = await Promise.all(firsts.map(model));
    const jobs = [0, 1, 2].map((index) => models[index % models.length]);
    if (!hasConditions) store.intercept = (request) => isConditional(request) && answer(501, "NotImplemented");
    // The outputs share no file name, so a condition on a key could not keep them apart.
    const options = firsts.length > 1 ? ([SHARDED, { to: "hf" }, { to: "dcp" }] as const) : Array(3).fill(SHARDED);
    const results = await Promise.allSettled(jobs.map(({ file }, index) => convert(file, OUT, options[index])));
    const codes = results.map((result) => (result.status === "rejected" ? result.reason.code : "won"));
    expect(codes.toSorted()).toEqual(["exists", "exists", "won"]);
    expect(await describeTensors(OUT)).toEqual(jobs[codes.indexOf("won")].tensors);
    expect([hiddenKeys(), store.uploads.size]).toEqual([[], 0]);
  });

  it("that all overwrite leave one model", async () => {
    const models = await Promise.all([1, 2, 3].map(model));
    await convert(models[0].file, OUT, SHARDED);
    await Promise.all(models.map(({ file }) => convert(file, OUT, { ...SHARDED, overwrite: true })));
    expect(models.map(({ tensors }) => tensors)).toContainEqual(await describeTensors(OUT));
  });
});

it.each([true, false])("uploads that have expired cost no old model (parts can be listed: %s)", async (canList) => {
  const [old, next] = [await model(1), await model(2)];
  await convert(old.file, OUT, SHARDED);
  const isDenied = ({ method, query }) => !canList && method === "GET" && query.has("uploadId");
  let isKilled = false;
  store.intercept = (request, act) => {
    if (isKilled || isDenied(request)) return answer(403, "AccessDenied");
    isKilled = request.method === "PUT" && request.key.endsWith("publishing.json");
    return act();
  };
  await refusal(convert(next.file, OUT, { ...SHARDED, overwrite: true }));
  store.uploads.clear();
  store.intercept = (request) => isDenied(request) && answer(403, "AccessDenied");
  expect((await refusal(convert(next.file, OUT, SHARDED))).code).toBe("exists");
  expect(await describeTensors(OUT)).toEqual(old.tensors);
  await convert(next.file, OUT, { ...SHARDED, overwrite: true, resume: true });
  expect(await describeTensors(OUT)).toEqual(next.tensors);
});

it("an upload that is dropped after a conflict is sent again", async () => {
  const { file, tensors } = await model(1);
  store.intercept = (request) => {
    if (!isCompletion(request) || !request.key.includes("00002-of")) return;
    store.uploads.get(request.query.get("uploadId")).isOvertaken = true;
    store.intercept = undefined;
  };
  await convert(file, OUT, SHARDED);
  expect([await describeTensors(OUT), store.intercept]).toEqual([tensors, undefined]);
});

describe("a new connection", () => {
  const object = async () => new Place(s3Storage(await connect()), OUT);

  it("repeats an exclusive write after a conflict, and knows its own after a lost reply", async () => {
    const replies = [() => answer(409, "ConditionalRequestConflict"), (act) => act() && answer(500, "InternalError")];
    store.intercept = (_, act) => replies.shift()?.(act);
    const place = await object();
    await place.write("first", { sync: true, exclusive: true });
    expect((await refusal(place.write("second", { sync: true, exclusive: true }))).code).toBe("exists");
    expect(await place.readText()).toBe("first");
  });

  it("outlasts more 503s than it has attempts, unless AWS_MAX_ATTEMPTS limits them", async () => {
    let count = 0;
    store.intercept = () => count++ < 8 && answer(503, "SlowDown");
    expect(await (await object()).stat()).toBeUndefined();
    vi.stubEnv("AWS_MAX_ATTEMPTS", "2");
    count = 0;
    expect([(await refusal((await object()).stat())).code, count]).toEqual(["io", 2]);
  });

  it("reads unsigned when asked to", async () => {
    store.put("out", "public");
    store.intercept = ({ headers }) => headers.authorization && answer(403, "AccessDenied");
    vi.stubEnv("AWS_NO_SIGN_REQUEST", "1");
    for (const name of ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]) vi.stubEnv(name, undefined);
    expect(await (await object()).readText()).toBe("public");
  });

  it("addresses buckets by path, unless asked not to", async () => {
    expect((await connect()).client.config.forcePathStyle).toBe(true);
    vi.stubEnv("AWS_S3_ADDRESSING_STYLE", "virtual");
    expect((await connect()).client.config.forcePathStyle).toBe(false);
  });
});

it("a bucket with Object Lock gets checksums", async () => {
  const { file, tensors } = await model(1);
  const message = "Content-MD5 OR x-amz-checksum- HTTP header is required for Put Object requests with Object Lock";
  store.intercept = ({ method, headers, body }) =>
    method === "PUT" &&
    headers["content-md5"] !== createHash("md5").update(body).digest("base64") &&
    answer(400, "InvalidRequest", message);
  await convert(file, OUT, SHARDED);
  expect(await describeTensors(OUT)).toEqual(tensors);
});

it.each([`s3://key:SECRET/x@${BUCKET}/out`, `${OUT}?X-Amz-Signature=SECRET`])("%s is refused unseen", async (url) => {
  expect(await refusal(open(url))).toMatchObject({ code: "invalid", file: OUT });
});
