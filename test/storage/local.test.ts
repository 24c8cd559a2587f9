import { locate } from "../../src/storage/locate.ts";
import { scratch } from "../support/scratch.ts";
import { readConformance, writeConformance } from "./conformance.ts";

readConformance(() => locate(scratch()));
writeConformance(() => locate(scratch()));
