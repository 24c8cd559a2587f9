import { expect, onTestFinished, test, vi } from "vitest";
import { localStorage } from "../../src/storage/local.ts";
import { Place } from "../../src/storage/place.ts";

test("a Windows path has a name and a parent", () => {
  const platform = vi.spyOn(process, "platform", "get").mockReturnValue("win32");
  onTestFinished(() => platform.mockRestore());
  const { name, parent } = new Place(localStorage, "C:\\runs\\out\\");
  expect([name, parent.path, parent.parent.path]).toEqual(["out", "C:/runs", "C:/"]);
});
