import { RestitchError } from "../errors.ts";
import { isJsonObject, type JsonObject } from "../storage/json.ts";

/** Reads a framework's settings, and notes those that affect logits in a way that an `Architecture` cannot hold. */
export class Fields {
  /** Such as `hidden_act is "relu"`. They matter only where the model must be described to another framework. */
  readonly obstacles: string[];
  readonly file: string;
  private readonly values: JsonObject;
  private readonly prefix: string;

  constructor(values: JsonObject, file: string, prefix = "", obstacles: string[] = []) {
    this.values = values;
    this.file = file;
    this.prefix = prefix;
    this.obstacles = obstacles;
  }

  /** Null counts as absent. */
  get(key: string): unknown {
    return this.values[key] ?? undefined;
  }

  has(key: string): boolean {
    return this.get(key) !== undefined;
  }

  /** A whole number from 1. */
  size(key: string, fallback?: number): number {
    const value = this.get(key) ?? fallback;
    const isSize = typeof value === "number" && Number.isSafeInteger(value) && value > 0;
    return isSize ? value : this.fail(key, "a whole number from 1");
  }

  optionalSize(key: string): number | undefined {
    return this.has(key) ? this.size(key) : undefined;
  }

  number(key: string, fallback?: number): number {
    const value = this.get(key) ?? fallback;
    return Number.isFinite(value) ? (value as number) : this.fail(key, "a number");
  }

  flag(key: string, fallback = false): boolean {
    const value = this.get(key) ?? fallback;
    return typeof value === "boolean" ? value : this.fail(key, "true or false");
  }

  list(key: string, length?: number): unknown[] | undefined {
    const value = this.get(key);
    if (value === undefined || (Array.isArray(value) && value.length === (length ?? value.length))) return value;
    return this.fail(key, length === undefined ? "a list" : `a list of ${length}`);
  }

  inner(key: string, defaults?: JsonObject): Fields {
    const value = this.get(key) ?? {};
    if (!isJsonObject(value)) return this.fail(key, "an object");
    return new Fields({ ...defaults, ...value }, this.file, `${this.prefix}${key}.`, this.obstacles);
  }

  /** What the value stands for. Any other value is an obstacle, for which the first meaning stands in. */
  choice<T>(key: string, meanings: Record<string, T>, fallback?: string): T {
    const value = String(this.get(key) ?? fallback);
    if (Object.hasOwn(meanings, value)) return meanings[value];
    this.reject(key);
    return Object.values(meanings)[0];
  }

  /** Each of these must be absent, or have the given value. */
  expect(neutral: JsonObject): void {
    for (const [key, value] of Object.entries(neutral)) if (this.has(key) && this.get(key) !== value) this.reject(key);
  }

  reject(key: string, why = ""): void {
    this.obstacles.push(`${this.prefix}${key} is ${JSON.stringify(this.get(key) ?? null)}${why && ` ${why}`}`);
  }

  private fail(key: string, expected: string): never {
    const found = this.has(key) ? `is ${JSON.stringify(this.get(key))}` : "is missing";
    throw new RestitchError("invalid", `${this.prefix}${key} ${found}, and should be ${expected}`, { file: this.file });
  }
}
