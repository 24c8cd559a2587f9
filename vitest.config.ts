import { defineConfig } from "vitest/config";

/** Suites that need more than Node and this checkout, or more time. Each has a folder under test/ and an npm script. */
const EXTERNAL = ["docs", "interop", "mpi", "package", "slow", "s3"];

export default defineConfig({
  test: {
    maxWorkers: "100%",
    projects: [
      {
        test: {
          name: "unit",
          include: ["test/**/*.test.ts"],
          exclude: EXTERNAL.map((name) => `test/${name}/**`),
          testTimeout: 60_000,
          isolate: false,
        },
      },
      ...EXTERNAL.map((name) => ({
        test: {
          name,
          include: [`test/${name}/**/*.test.ts`],
          testTimeout: 900_000,
          hookTimeout: 1_800_000,
          fileParallelism: false,
        },
      })),
    ],
  },
});
