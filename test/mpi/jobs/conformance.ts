import { initProcessGroup } from "../../../src/comm/init.ts";
import { CASES } from "../../comm/conformance.ts";

await using world = await initProcessGroup({ timeout: 30_000 });
for (const [name, run] of Object.entries(CASES)) {
  const group = await world.duplicate();
  const outcome = await run(group).then(
    () => "passed",
    (error) => error.stack,
  );
  await group.close();
  const outcomes = await world.gather(outcome);
  if (outcomes) console.log(JSON.stringify({ name, outcomes }));
}
