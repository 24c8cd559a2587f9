"""Real Paddle reads what restitch wrote."""

import paddle
from paddle.distributed import load_state_dict

from paddle_fixtures import make  # noqa: F401  (the tests call it)
from paddle_support import describe_state, on_ranks, shard


def load_file(path):
    return describe_state(paddle.load(path))


def zeros(tensors):
    return {name: paddle.zeros(it["shape"], "float32").astype(it["dtype"]) for name, it in tensors.items()}


def load_folder(path, tensors):
    state = zeros(tensors)
    load_state_dict(state, path)
    return describe_state(state)


def load_rows(path, source, ranks):
    """Each rank asks for its rows of the tensors in the file `source`, and must get them."""

    def work(rank):
        wholes = {key: whole for key, whole in paddle.load(source).items() if whole.shape[0] % ranks == 0}
        rows = {key: (rank * len(it) // ranks, (rank + 1) * len(it) // ranks) for key, it in wholes.items()}
        state = {key: shard(key, paddle.zeros_like(whole), rows[key]) for key, whole in wholes.items()}
        load_state_dict(state, path)
        assert state
        for key, part in state.items():
            assert paddle.equal_all(part.local_tensor, wholes[key][slice(*rows[key])]), key

    on_ranks(ranks, work)


def train(steps, load=None, save=None):
    """The losses of `steps` steps of AdamW, after resuming from `load`.pdparams and `load`.pdopt."""
    paddle.seed(0)
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 6), paddle.nn.Tanh(), paddle.nn.Linear(6, 2))
    schedule = paddle.optimizer.lr.ExponentialDecay(0.1, 0.9)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())
    batch = paddle.randn([8, 4])
    if load:
        model.set_state_dict(paddle.load(f"{load}.pdparams"))
        optimizer.set_state_dict(paddle.load(f"{load}.pdopt"))
    losses = []
    for _ in range(steps):
        loss = (model(batch) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        losses.append(float(loss))
    if save:
        paddle.save(model.state_dict(), f"{save}.pdparams")
        paddle.save(optimizer.state_dict(), f"{save}.pdopt")
    return losses


def apply_linear(path, inputs):
    weights = paddle.load(path)
    layer = paddle.nn.Linear(*weights["weight"].shape)
    layer.set_state_dict(weights)
    return layer(paddle.to_tensor(inputs, "float32")).tolist()
