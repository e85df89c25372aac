"""Seeded random sequences of everyday operations, on our tables and on PyTorch's.

Each operation must give PyTorch's result. One that uses all of `weight` may be refused instead, and
must then have changed nothing. `OUTRIGGER_TEST_SEEDS=2000` runs more sequences.
"""

import copy
import io
import os
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import outrigger
import outrigger.torch as ot

ROWS, WIDTH, OPERATIONS_IN_A_RUN = 12, 3, 40
ALL_KEYS = torch.arange(ROWS)
SEEDS = int(os.environ.get("OUTRIGGER_TEST_SEEDS", "40"))
OPERATIONS, MAY_REFUSE = [], set()


class Model(nn.Module):
    def __init__(self, table, bag):
        super().__init__()
        self.table, self.bag, self.head = table, bag, nn.Linear(WIDTH, 1)

    def forward(self, keys):
        return self.head(self.table(keys).sum(1) * self.bag(keys).tanh())


class Script:
    """A model and its optimizer, with Outrigger's classes or with PyTorch's."""

    def __init__(self, is_ours, has_length, plan):
        self.is_ours, self.has_length, self.plan = is_ours, has_length, plan
        self.model, self.optimizer, self.saved = self.new_model(), None, []
        self.new_optimizer(0.1)

    def new_model(self):
        torch.manual_seed(0)
        layers = ot if self.is_ours else nn
        keys = {} if self.has_length or not self.is_ours else {"keys": ALL_KEYS}
        first = torch.randn(2, ROWS, WIDTH)
        return Model(
            layers.Embedding.from_pretrained(first[0], False, **self.plan["table"], **keys),
            layers.EmbeddingBag.from_pretrained(first[1], False, **self.plan["bag"], **keys),
        )

    def new_optimizer(self, rate):
        name, options = self.plan["optimizer"]
        if self.is_ours:
            spec = getattr(outrigger, name)(rate, **options)
            self.optimizer = ot.Optimizer(self.model.named_parameters(), spec)
        else:
            self.optimizer = getattr(torch.optim, name)(self.model.parameters(), rate, **options)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def loss(self, rng):
        keys = torch.tensor([[rng.randrange(ROWS) for _ in range(2)] for _ in range(3)])
        return (self.model(keys) - 1).square().mean().clamp(max=20)

    def table(self, rng):
        return rng.choice([self.model.table, self.model.bag])

    def gradients(self):
        return [it.grad for it in self.model.parameters() if it.grad is not None]

    def observe(self):
        with torch.no_grad():
            tables = [it.weight[ALL_KEYS] for it in (self.model.table, self.model.bag)]
            return [*tables, *self.model.head.parameters()]


def operation(function):
    OPERATIONS.append(function)
    return function


def may_refuse(function):
    MAY_REFUSE.add(function)
    return operation(function)


def on_gradient(change):
    """An operation that runs a backward pass, and then `change(weight, rng)`."""

    def run(script, rng):
        script.loss(rng).backward()
        return change(script.table(rng).weight, rng)

    run.__name__ = change.__name__
    return operation(run)


@operation
def train(script, rng):
    rng.choice([script.optimizer, script.model]).zero_grad(rng.random() < 0.7)
    loss = script.loss(rng)
    loss.backward()
    script.optimizer.step()
    return loss


@operation
def step(script, rng):
    script.loss(rng).backward()
    nn.utils.clip_grad_norm_(script.model.parameters(), 3.0)
    script.optimizer.step()


OPERATIONS += [train, step] * 4


@operation
def step_with_closure(script, rng):
    def closure():
        script.optimizer.zero_grad()
        (loss := script.loss(rng)).backward()
        return loss

    return script.optimizer.step(closure)


@operation
def step_with_scaler(script, rng):
    scaler = torch.amp.GradScaler("cpu", init_scale=rng.choice([1024.0, float("inf")]))
    script.optimizer.zero_grad()
    scaler.scale(script.loss(rng)).backward()
    if rng.random() < 0.5:
        scaler.unscale_(script.optimizer)
        nn.utils.clip_grad_norm_(script.model.parameters(), 0.5)
    scaler.step(script.optimizer)
    scaler.update()
    script.optimizer.zero_grad()
    return scaler.get_scale()


@operation
def step_with_hooks(script, rng):
    weight, seen = script.table(rng).weight, []
    mask = (ALL_KEYS[:, None] % 2).float()
    hooks = [
        weight.register_hook(rng.choice([lambda it: it * mask, lambda it: it.clamp(-0.1, 0.1)])),
        weight.register_post_accumulate_grad_hook(lambda it: seen.append(it.grad.norm())),
    ]
    train(script, rng)
    for hook in hooks:
        hook.remove()
    return seen


@operation
def step_with_gradient_penalty(script, rng):
    if script.model.table.scale_grad_by_freq:
        # PyTorch leaves that scale out of its second derivative.
        return
    script.optimizer.zero_grad()
    loss = script.model.table(torch.tensor([rng.randrange(ROWS), 0])).sin().sum()
    [gradient] = torch.autograd.grad(loss, [script.model.table.weight], create_graph=True)
    (loss + 0.1 * gradient.square().sum()).backward()
    script.optimizer.step()


@operation
def clip(script, rng):
    script.loss(rng).backward()
    parameters, foreach = script.model.parameters(), rng.choice([None, True])
    if rng.random() < 0.3:
        return nn.utils.clip_grad_value_(parameters, 0.05, foreach)
    return nn.utils.clip_grad_norm_(parameters, 0.2, rng.choice([1, 2, "inf"]), foreach=foreach)


@operation
def log_gradients(script, rng):
    gradients = torch.autograd.grad(script.loss(rng), list(script.model.parameters()))
    return [
        torch.cat([it.flatten() for it in gradients]).norm(),
        [(it.max(), it.abs().sum(), it.sum(0), it.isfinite().all()) for it in gradients],
        [(it != 0).sum() for it in gradients],
    ]


@on_gradient
def divide_gradient(weight, rng):
    weight.grad /= 3


@on_gradient
def assign_gradient(weight, rng):
    weight.grad = torch.where(weight.grad > 0, weight.grad.detach().clone(), 0.5 * weight.grad)


@on_gradient
def change_gradient_data(weight, rng):
    weight.grad.data.mul_(0.5)
    weight.grad.data = weight.grad.data.sign() * 0.1


@on_gradient
def change_flat_gradient(weight, rng):
    weight.grad.view(-1).clamp_(max=0.01)
    weight.grad = (2 * weight.grad.reshape(-1)).view_as(weight.grad)


@on_gradient
def freeze_rows(weight, rng):
    key = rng.randrange(ROWS)
    index = rng.choice([key, [key, 1], slice(key), slice(key, None), (slice(None), 1), (key, 2)])
    weight.grad[index] = 0


@on_gradient
def scale_some_rows(weight, rng):
    weight.grad[rng.choice([3, slice(2, 7), (..., 0), torch.tensor([1, 4])])] *= 0.5
    weight.grad[5].add_(0.25)
    weight.grad[weight.grad > 0.2] = 0.2
    return weight.grad[ALL_KEYS]


@on_gradient
def normalize_rows(weight, rng):
    weight.grad -= weight.grad.mean(dim=1, keepdim=True)
    weight.grad.div_(weight.grad.norm(dim=1, keepdim=True).clamp(min=1))


@on_gradient
def average_gradients(weight, rng):
    total = torch.zeros_like(weight)
    for _ in range(2):
        total += weight.grad
    weight.grad.copy_(copy.deepcopy(total / 4))


@operation
def project_one_gradient_on_another(script, rng):
    weight, losses = script.table(rng).weight, [script.loss(rng) for _ in "ab"]
    first, second = (torch.autograd.grad(it, weight)[0].flatten() for it in losses)
    weight.grad = (first - 0.1 * first.dot(second).tanh() * second).view_as(weight)


@on_gradient
def use_keys_as_positions(weight, rng):
    used = weight.grad.abs().sum(1).gt(1e-3).nonzero()
    weight.grad.index_fill_(0, used[:1, 0], 0)
    weight.grad[:, :1].zero_()
    assert torch.equal(weight.grad, weight.grad.clone())
    return used


@on_gradient
def step_towards_the_gradient_and_back(weight, rng):
    before = weight.data.clone()
    weight.data.add_(weight.grad, alpha=0.1)
    moved = (weight.grad * weight).sum().detach()
    weight.data = before
    return moved


@operation
def swap_the_data(script, rng):
    weight = script.table(rng).weight
    own, weight.data = weight.data, torch.ones(ROWS, WIDTH)
    loss = script.loss(rng)
    weight.data = own
    return loss


@operation
def initialize_one_row(script, rng):
    weight = script.table(rng).weight
    nn.init.constant_(weight[rng.randrange(ROWS)], 0.5)
    weight.data[ALL_KEYS[rng.randrange(ROWS)]].neg_()
    weight[2:4].sum().backward()


@operation
def change_rate(script, rng):
    if rng.random() < 0.5:
        script.scheduler.step()
    else:
        script.optimizer.param_groups[0]["lr"] = rng.choice([0.0, 0.05, 0.2])


@operation
def save_states(script, rng):
    file = io.BytesIO()
    torch.save([script.model.state_dict(), script.optimizer.state_dict()], file)
    script.saved.append(file.getvalue())


@operation
def load_states(script, rng):
    if script.saved:
        states = torch.load(io.BytesIO(rng.choice(script.saved)))
        pairs = list(zip((script.model, script.optimizer), states, strict=True))
        for target, state in rng.sample(pairs, rng.choice([1, 2])):
            target.load_state_dict(state)


@operation
def hold_a_state_dict_over_a_step(script, rng):
    state = script.model.state_dict()
    train(script, rng)
    script.model.load_state_dict(state)


@operation
def edit_a_state_dict(script, rng):
    for tensor in script.model.state_dict().values():
        if tensor.is_floating_point():
            tensor.mul_(0.9)


@operation
def score_with_a_copy(script, rng):
    file = io.BytesIO()
    torch.save(script.model, file)
    copies = [
        copy.deepcopy(script.model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ]
    state = torch.get_rng_state()
    copies.append(script.new_model())
    torch.set_rng_state(state)
    copies[-1].load_state_dict(script.model.state_dict())
    train(script, rng)
    return [it(ALL_KEYS[:, None]) for it in copies]


@operation
def go_on_with_a_copy(script, rng):
    script.model = copy.deepcopy(script.model)
    if script.is_ours:
        script.optimizer.close()
    script.new_optimizer(0.1)


@operation
def make_another_optimizer(script, rng):
    script.new_optimizer(0.05)


@operation
def reset_optimizer_state(script, rng):
    if script.is_ours:
        script.optimizer.state.clear()
    else:
        # PyTorch's Adagrad makes its state only in its constructor.
        groups = script.optimizer.param_groups
        name, options = script.plan["optimizer"]
        fresh = getattr(torch.optim, name)(groups[0]["params"], 0.1, **options)
        script.optimizer.state = fresh.state


@operation
def freeze_for_a_step(script, rng):
    table = script.table(rng).requires_grad_(False)
    script.optimizer.zero_grad()
    train(script, rng)
    table.requires_grad_(True)


@operation
def set_rows(script, rng):
    weight, key = script.table(rng).weight, rng.randrange(ROWS)
    with torch.no_grad():
        weight[rng.choice([key, [key, 0], slice(2, 4), (key, 1)])] = 0.5
        weight.data[rng.randrange(ROWS)].mul_(-1)
        weight[1:3] += 0.25
    return weight[key]


@operation
def set_dense_weights(script, rng):
    script.model.head.weight.data.clamp_(-0.3, 0.3)


@operation
def convert_and_back(script, rng):
    script.model.double().float().to("cpu").eval().train()


@operation
def use_functional(script, rng):
    weight = script.table(rng).weight
    (nn.functional.embedding(ALL_KEYS[:3], weight).sum() + weight[[4, 4]].square().sum()).backward()


@may_refuse
def score_all_rows(script, rng):
    scores = torch.ones(2, WIDTH) @ script.table(rng).weight.T
    scores.softmax(1)[:, 0].sum().backward()
    return scores


@may_refuse
def penalize_all_rows(script, rng):
    (0.01 * script.table(rng).weight.square().sum()).backward()


@may_refuse
def change_all_rows(script, rng):
    weight = script.table(rng).weight
    change = rng.choice([lambda it: it.clamp_(-1, 1), lambda it: it.T[0].add_(0.1)])
    change(weight.data)


@may_refuse
def read_all_rows(script, rng):
    weight = script.table(rng).weight
    return weight.norm(), weight.detach().numpy().copy(), weight.tolist()


def draw_plan(rng, has_length):
    optimizers = [("SGD", {}), ("Adagrad", {"initial_accumulator_value": 0.1})]
    if has_length:
        optimizers.append(("SGD", {"momentum": 0.5, "weight_decay": 0.01}))
    return {
        "optimizer": rng.choice(optimizers),
        "table": rng.choice(
            [{}, {"padding_idx": 2}, {"max_norm": 1.5}, {"scale_grad_by_freq": True}]
        ),
        "bag": rng.choice(
            [{"mode": "sum"}, {"padding_idx": 1}, {"mode": "max"}, {"max_norm": 1.5}]
        ),
    }


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:Seems like `optimizer.step")
@pytest.mark.parametrize("has_length", [True, False], ids=["with num_embeddings", "without"])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_script_gives_pytorchs_results(seed, has_length):
    rng = random.Random(seed)
    plan = draw_plan(rng, has_length)
    ours, theirs = (Script(is_ours, has_length, plan) for is_ours in (True, False))
    done = []
    for chosen in rng.choices(OPERATIONS, k=OPERATIONS_IN_A_RUN):
        done.append(chosen.__name__)
        own_seed = rng.random()
        try:
            got = chosen(ours, random.Random(own_seed))
        except outrigger.UsageError:
            if has_length or chosen not in MAY_REFUSE:
                raise
            got = expected = None
        else:
            expected = chosen(theirs, random.Random(own_seed))
        assert_close(
            [got, ours.observe()],
            [expected, theirs.observe()],
            atol=1e-3,
            rtol=1e-3,
            msg=lambda problem: f"{problem}\nafter {done}\nwith {plan}",
        )
    ours.optimizer.close()
    assert_close(ours.observe(), theirs.observe(), atol=1e-3, rtol=1e-3)
