import { getOrInsert } from "../collections.ts";
import type { Parameter } from "./parameters.ts";

/** Parameters in order, of which one is found by name or replaced without a pass over the rest. */
export class ParameterList {
  /** What each of the original parameters has become. */
  readonly #places: (readonly Parameter[])[] = [];
  readonly #placeOf = new Map<Parameter, number>();
  readonly #byName = new Map<string, Parameter[]>();
  /** The names that several parameters have. */
  readonly clashes = new Set<string>();

  constructor(parameters: readonly Parameter[]) {
    for (const parameter of parameters) this.append(parameter);
  }

  filter(test: (parameter: Parameter) => unknown = () => true): Parameter[] {
    const found: Parameter[] = [];
    for (const place of this.#places) for (const parameter of place) if (test(parameter)) found.push(parameter);
    return found;
  }

  /** In the list's order. */
  named(names: readonly string[]): Parameter[] {
    const placeOf = (parameter: Parameter): number => this.#placeOf.get(parameter) as number;
    const within = (parameter: Parameter): number => this.#places[placeOf(parameter)].indexOf(parameter);
    const found = [...new Set(names)].flatMap((name) => this.#byName.get(name) ?? []);
    return found.sort((a, b) => placeOf(a) - placeOf(b) || within(a) - within(b));
  }

  append(parameter: Parameter): void {
    this.#add(parameter, this.#places.push([parameter]) - 1);
  }

  /** Puts each key's list in its place. */
  replace(changes: ReadonlyMap<Parameter, readonly Parameter[]>): void {
    for (const at of new Set(Array.from(changes.keys(), (it) => this.#placeOf.get(it) as number)))
      this.#places[at] = this.#places[at].flatMap((it) => changes.get(it) ?? it);
    for (const [old, made] of changes) {
      const at = this.#placeOf.get(old) as number;
      const namesakes = this.#byName.get(old.name) as Parameter[];
      namesakes.splice(namesakes.indexOf(old), 1);
      if (namesakes.length < 2) this.clashes.delete(old.name);
      this.#placeOf.delete(old);
      for (const parameter of made) this.#add(parameter, at);
    }
  }

  #add(parameter: Parameter, at: number): void {
    this.#placeOf.set(parameter, at);
    if (getOrInsert(this.#byName, parameter.name, () => []).push(parameter) > 1) this.clashes.add(parameter.name);
  }
}
