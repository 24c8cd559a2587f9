// How to start several ranks on this machine, kept to the loopback interface. The number of ranks follows.
import path from "node:path";

const words = (text) => text.split(" ");

export const LAUNCHERS = {
  "Open MPI": [
    ...words("mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none --host 127.0.0.1:64"),
    ...words("--mca oob_tcp_if_include lo --mca btl_tcp_if_include lo --mca pml ob1"),
  ],
  MPICH: words("mpirun.mpich -launcher fork -hosts 127.0.0.1 -iface lo -genv UCX_NET_DEVICES lo"),
};

/** torchrun's store listens on every interface, so it gets a network of its own that has only loopback. */
export const torchrunOf = (environment) => [
  ...["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"],
  path.join(environment, "bin", "python"),
  ...words("-m torch.distributed.run --nnodes 1 --master-addr 127.0.0.1 --master-port 29611"),
];
