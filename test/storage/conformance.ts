// What every storage must do. `place()` gives an empty folder in the one under test.
import { randomBytes } from "node:crypto";
import { expect, it } from "vitest";
import { execute } from "../../src/engine/execute.ts";
import { copiedFile, planFiles } from "../../src/engine/plan.ts";
import { memoryBytes, readAll, readRange } from "../../src/storage/bytes.ts";
import { refusal } from "../support/checkpoints.ts";

const LOOSE = { sync: false };

/** `put(place, content)` stores a file by other means, for a storage that only reads. */
export function readConformance(place, put = (file, content) => file.write(content, LOOSE)) {
  it("reads any range of a file, whatever its name", async () => {
    const file = (await place()).child("a b+é%20/.metadata");
    const content = randomBytes(70_000);
    await put(file, content);
    expect(await file.stat()).toMatchObject({ kind: "file", size: content.length });
    const bytes = await file.open();
    for (const [start, length] of [
      [0, 1],
      [69_999, 1],
      [123, 65_537],
      [5, 0],
    ]) {
      expect((await readRange(bytes, start, length)).equals(content.subarray(start, start + length))).toBe(true);
    }
  });

  it("says that a missing file is missing", async () => {
    const file = (await place()).child("nothing");
    expect(await file.stat()).toBeUndefined();
    expect((await refusal(file.open())).code).toBe("not-found");
  });

  it("notices a file that changes after it was opened", async () => {
    const file = (await place()).child("data");
    await put(file, Buffer.alloc(100, 1));
    const bytes = await file.open();
    await new Promise((resolve) => setTimeout(resolve, 20));
    await put(file, Buffer.alloc(100, 2));
    expect((await refusal(readAll(bytes))).message).toMatch(/changed/);
  });
}

export function writeConformance(place) {
  it("lists files and folders, and not those of a sibling with a longer name", async () => {
    const root = await place();
    for (const name of ["in/a", "in/b", "in/c", "in/sub/d", "in2/e"]) await root.child(name).write(name, LOOSE);
    await root.child("in/empty").write("", LOOSE);
    const listing = [...(await root.child("in").list())].map(([name, { kind, size }]) => `${name} ${kind} ${size}`);
    expect(listing).toEqual(["a file 4", "b file 4", "c file 4", "empty file 0", "sub folder 0"]);
    expect(await root.child("in/sub").stat()).toMatchObject({ kind: "folder" });
    await root.child("in").remove();
    await root.child("never").remove();
    expect(await root.child("in/sub/d").stat()).toBeUndefined();
    expect(await root.child("in2/e").readText()).toBe("in2/e");
  });

  it("takes a file of several parts", async () => {
    const file = (await place()).child("large");
    const content = randomBytes(20_000_000);
    await execute(planFiles([copiedFile("large", memoryBytes(content))]), ({ size }) =>
      file.storage.create(file.path, size, LOOSE),
    );
    expect((await readAll(await file.open())).equals(content)).toBe(true);
  });

  it("renames a file over another", async () => {
    const root = await place();
    await root.child("old").write("old", LOOSE);
    await root.child("new one").write("new", LOOSE);
    await root.storage.rename(root.child("new one").path, root.child("old").path);
    expect([...(await root.list()).keys()]).toEqual(["old"]);
    expect(await root.child("old").readText()).toBe("new");
  });

  it("lets only one writer create a file exclusively", async () => {
    const file = (await place()).child("claim");
    await file.write("first", { ...LOOSE, exclusive: true });
    expect((await refusal(file.write("second", { ...LOOSE, exclusive: true }))).code).toBe("exists");
    expect(await file.readText()).toBe("first");
  });
}
