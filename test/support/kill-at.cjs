// Preloaded into a job: sends it SIGKILL just before its KILL_AT-th change to the file system.
// With KILL_ON, only calls of that function count.
const fs = require("node:fs");

const { KILL_AT, KILL_ON, KILL_RANK, OMPI_COMM_WORLD_RANK } = process.env;
let left = KILL_RANK === OMPI_COMM_WORLD_RANK ? Number(KILL_AT) : Number.POSITIVE_INFINITY;

function count(owner, name, changes = () => true) {
  if (KILL_ON && KILL_ON !== name) return;
  const original = owner[name];
  owner[name] = (...args) => {
    if (changes(...args) && --left === 0) process.kill(process.pid, "SIGKILL");
    return original(...args);
  };
}

count(fs, "openSync", (_, flags) => /^w/.test(flags));
count(fs, "writeSync", (descriptor) => descriptor > 2);
count(fs, "renameSync");
count(fs.promises, "rm");
