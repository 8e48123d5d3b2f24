"""CompressedTensor beside a plain tensor."""

import copy
import gc
import io
import itertools
import pickle
import random
import threading
from functools import partial

import fake_device
import numpy as np
import pytest
import torch
from array_helpers import assert_counts, drawn, fails_at_line, shaded
from helpers import DATA
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import DataLoader, TensorDataset

from rl_utils.compressed_array import CompressedArray, CompressedTensor

pytestmark = pytest.mark.filterwarnings("ignore:.*(vectors|expanded tensors|was resized)")
IMAGES = torch.from_numpy(np.concatenate((shaded(12), drawn(12))))


def holding(plain, **options):
    return CompressedTensor(plain.shape, plain.dtype, **options).copy_(plain)


@pytest.fixture
def decoded(monkeypatch):
    """How many frames each decoding took."""
    counts, decode = [], CompressedArray._decode
    monkeypatch.setattr(CompressedArray, "_decode", lambda array, ids: counts.append(ids.size) or decode(array, ids))
    return counts


def random_view(rng, x):
    if x.ndim == 0 or x.numel() == 0:
        return lambda t: t
    axis, other = rng.choice([0, 0, rng.randrange(x.ndim)]), rng.randrange(x.ndim)
    place, step, before = rng.randrange(x.shape[axis]), rng.choice([1, 1, 2]), (slice(None),) * axis
    return rng.choice(
        [
            lambda t: t.select(axis, place),
            lambda t: t[(*before, slice(place, None, step))],
            lambda t: t[(*before, slice(place))],
            lambda t: t.transpose(axis, other),
            lambda t: t.transpose(0, min(1, x.ndim - 1)),
            lambda t: t.flatten(min(axis, other), max(axis, other)),
            lambda t: t.reshape(-1, *x.shape[-3:]),
            lambda t: t.unsqueeze(axis),
            lambda t: t.squeeze(),
            lambda t: t.expand(2, *x.shape),
            lambda t: t.unfold(axis, place + 1, step),
            lambda t: t.split(2, axis)[-1],
            lambda t: t.unbind(0)[0],
            lambda t: t.flatten()[7:],
            lambda t: t.diagonal(0, 0, -1) if x.ndim > 1 else t,
            lambda t: t.contiguous(),
            lambda t: t.clone(),
            lambda t: t.detach(),
        ]
    )


def random_operation(rng, x):
    def values(shape):
        return torch.randint(9, shape, generator=torch.Generator().manual_seed(rng.randrange(99))).to(x.dtype)

    whole, one = values(x.shape), values(x.shape[1:])
    operations = [
        lambda t: t.copy_(whole),
        lambda t: t.copy_(one.double()),
        lambda t: t.fill_(3),
        lambda t: t.zero_(),
        lambda t: t.add_(whole),
        lambda t: t.masked_fill_(whole > 4, 1),
        lambda t: torch.add(whole, whole, out=t),
        lambda t: t.float() / 255,
        lambda t: t.double().sum(),
        lambda t: torch.stack((t, whole)),
        lambda t: torch.zeros_like(t),
        lambda t: torch.empty_like(whole).copy_(t),
        lambda t: torch.tensor(t.tolist()),
        lambda t: t[whole > 4],
    ]
    if x.ndim and len(x):
        rows = torch.tensor(rng.sample(range(-len(x), 0), min(len(x), 3)))
        mask, some = torch.arange(len(x)) % 2 == 0, whole[rows]
        operations += 2 * [
            lambda t: t[rows],
            lambda t: t[rows.numpy()[:, None]],
            lambda t: t[mask],
            lambda t: t[rows.tolist()],
            lambda t: t[..., rows % max(x.shape[-1], 1)],
            lambda t: t[rows, 0],
            lambda t: t[:, rows % 1],
            lambda t: t[torch.tensor([len(x)])],
            lambda t: t.index_select(0, rows % len(x)),
            lambda t: t.__setitem__(rows, some),
            lambda t: t.__setitem__(rows.tolist(), some[None]),
            lambda t: t.__setitem__(mask, one),
            lambda t: t.__setitem__((rows, 0), 5),
            lambda t: t.__setitem__(0, one),
            lambda t: t.__setitem__(rows, t[-1].clone()),
            lambda t: t.index_put_((rows,), some, accumulate=True),
        ]
    if x.numel() and x.ndim:
        operations += row_operations(rng, x, values)
    return rng.choice(operations)


def row_operations(rng, x, values):
    """Some of their indices are negative or too large, which not all of them allow."""
    axis = rng.choice([0, 0, rng.randrange(-x.ndim, x.ndim)])
    length = x.shape[axis]
    listed = torch.tensor(rng.sample(range(length), min(length, 2))) + rng.choice([0, 0, 0, 0, -length, 1])
    listed_values = values(x.narrow(axis, 0, len(listed)).shape)
    shape = [rng.choice([size, size, rng.randint(1, size)]) for size in x.shape]
    shape[axis] = len(listed)
    wide = listed.view([-1 if other == axis % x.ndim else 1 for other in range(x.ndim)]).expand(shape)
    mixed, wide_values = values(shape).long() % length, values(shape)
    flat = torch.tensor([rng.randrange(x.numel()), -rng.randint(1, x.numel())])
    mask = (torch.arange(len(x)) == rng.randrange(4)).view(-1, *[1] * (x.ndim - 1))
    whole, two = values(x.shape), values((2,))
    return [
        lambda t: t.index_copy_(axis, listed, listed_values),
        lambda t: t.index_fill_(axis, listed, 7),
        lambda t: t.index_fill_(axis, listed[:0], torch.tensor(7)),
        lambda t: t.index_add_(axis, listed * 0, listed_values),
        lambda t: torch.index_select(t, axis, listed, out=listed_values.clone()),
        lambda t: t.index_select(axis, listed[0]),
        lambda t: t.gather(axis, wide),
        lambda t: torch.gather(t, axis, mixed, out=wide_values.clone()),
        lambda t: t.scatter_(axis, wide, wide_values),
        lambda t: t.scatter_(axis, mixed, 5),
        lambda t: t.scatter_add_(axis, mixed, wide_values),
        lambda t: t.scatter_reduce_(axis, mixed, wide_values, "amax", include_self=False),
        lambda t: t.take(flat),
        lambda t: t.put_(flat, two, accumulate=True),
        lambda t: t.masked_fill_(mask, 2),
        lambda t: t.masked_select(mask & (whole > 4)),
        lambda t: t.masked_scatter_(mask, whole),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4, 2, 3, 8, 9), torch.uint8),
        ((4, 3, 8, 9, 3), torch.uint8),
        ((5, 8, 9), torch.float32),
        ((3, 2, 8, 8), torch.bfloat16),
    ],
)
def test_random_views_and_operations_give_what_a_plain_tensor_gives(shape, dtype, mode):
    rng, compared = random.Random(0), 0
    plain = torch.randint(200, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    ours = holding(plain)
    with mode():
        for _ in range(600):
            theirs_view, our_view = plain, ours
            for _ in range(rng.randrange(4)):
                view = random_view(rng, theirs_view)
                theirs_view, our_view = view(theirs_view), view(our_view)
            operation, before = random_operation(rng, theirs_view), plain.clone()
            try:
                expected = operation(theirs_view)
            except (RuntimeError, IndexError):
                with pytest.raises((RuntimeError, IndexError)):
                    operation(our_view)
                plain.copy_(before)
            else:
                found, compared = operation(our_view), compared + 1
                assert found is expected or (found.dtype == expected.dtype and torch.equal(found, expected))
                assert torch.equal(our_view, theirs_view)
            assert torch.equal(ours, plain)
    assert compared > 450
    del our_view, found
    gc.collect()
    ours[0] = 0
    assert_counts(ours.array._pool, ours.array._ids)


def test_views_decode_nothing_and_an_index_only_its_rows(decoded):
    plain = IMAGES.view(6, 4, 3, 32, 32)
    ours = holding(plain)
    flat, turned, last = ours.reshape(-1, 3, 32, 32), ours.transpose(0, 1).flatten(0, 1), ours.permute(0, 1, 3, 4, 2)
    ours[1:3][0].copy_(plain[1])
    ours.clone().zero_()
    assert decoded == []
    assert type(flat[np.array([5, 0])]) is torch.Tensor and decoded == [6]
    assert torch.equal(turned[torch.tensor([7])], plain[1:2, 1]) and decoded == [6, 3]
    assert torch.equal(last[[2], [1]], plain[2:3, 1].permute(0, 2, 3, 1)) and decoded == [6, 3, 3]
    assert torch.equal(ours.view(24, -1)[[9]], IMAGES[9].view(1, -1)) and decoded == [6, 3, 3, 3]
    assert torch.equal(flat[[4, 4], :, [0, 9]], IMAGES[[4, 4], :, [0, 9]]) and decoded == [6, 3, 3, 3, 3]


ROWS, TWO = torch.tensor([9, 5]), IMAGES[:2]
WIDE = ROWS.view(2, 1, 1, 1).expand(TWO.shape)
ON_A_FEW_ROWS = {  # and how many rows each may decode
    "index_copy_": (lambda x: x.index_copy_(0, ROWS, TWO), 2),
    "index_fill_": (lambda x: x.index_fill_(0, -ROWS, 3), 2),
    "index_add_": (lambda x: x.index_add_(0, ROWS, TWO), 2),
    "index_select into": (lambda x: torch.index_select(x, 0, ROWS, out=TWO.clone()), 2),
    "scatter_": (lambda x: x.scatter_(0, WIDE, TWO), 2),
    "scatter_ along time": (lambda x: x.view(2, 12, 3, 32, 32).scatter_(1, WIDE[None], TWO[None]), 2),
    "gather": (lambda x: x.gather(0, WIDE), 2),
    "gather within images": (lambda x: x.gather(3, WIDE), 2),
    "gather of flattened images": (lambda x: x.flatten(1).gather(0, WIDE.flatten(1)), 2),
    "take_along_dim": (lambda x: x.take_along_dim(ROWS.view(2, 1, 1, 1), 0), 2),
    "take": (lambda x: x.take(ROWS * 3100), 2),
    "masked_fill_": (lambda x: x.masked_fill_((torch.arange(24) % 12 == 1).view(-1, 1, 1, 1), 0), 2),
    "unfold": (lambda x: x.unfold(0, 4, 1)[ROWS], 8),
    "unfold, then time first": (lambda x: x.unfold(0, 4, 1).movedim(-1, 1)[ROWS], 8),
    "unfold, for one env": (lambda x: x.view(6, 4, 3, 32, 32).unfold(0, 2, 1)[[0, 3], [1, 2]], 4),
    "unfold, one window": (lambda x: x.view(6, 4, 3, 32, 32).unfold(0, 2, 1)[3, 2] + 1, 2),
}


@pytest.mark.parametrize("name", ON_A_FEW_ROWS)
def test_an_operation_on_a_few_rows_decodes_only_those(name, decoded):
    (operation, rows), ours, plain = ON_A_FEW_ROWS[name], holding(IMAGES), IMAGES.clone()
    found = operation(ours)
    assert sum(decoded) <= 3 * rows
    assert torch.equal(found, operation(plain))
    assert torch.equal(ours, plain)


def test_a_row_out_of_range_is_refused_without_decoding(decoded):
    with pytest.raises(IndexError, match="index 24 is out of bounds"):
        holding(IMAGES).index_copy_(0, torch.tensor([0, 24]), TWO)
    assert decoded == []


@pytest.mark.parametrize("codec", ["auto", "tiles", "none"])
def test_a_clone_of_two_rows_is_saved_without_the_others(codec):
    ours = holding(IMAGES, codec=codec)
    whole = len(pickle.dumps(ours))
    clone = ours[5:7].clone()
    only_those = len(pickle.dumps(holding(IMAGES[5:7], codec=codec)))
    for saved in (clone, copy.deepcopy(clone), clone.clone(), clone.array):
        assert len(pickle.dumps(saved)) < 1.6 * only_those < whole
    assert len(pickle.dumps(ours)) == whole
    loaded, loaded_clone = through_torch_save((ours, clone))
    assert torch.equal(loaded, IMAGES)
    assert torch.equal(loaded_clone, IMAGES[5:7])
    assert len(pickle.dumps(loaded_clone)) < 1.6 * only_those


def test_what_would_miss_the_images_raises():
    ours = holding(IMAGES)
    for call in (
        ours.data_ptr,
        ours.const_data_ptr,
        lambda: ours.apply_(lambda _: 0),
        lambda: torch.utils.dlpack.to_dlpack(ours),
        lambda: setattr(ours, "data", torch.zeros_like(IMAGES)),
        lambda: setattr(ours, "data", holding(IMAGES // 2)),
        lambda: setattr(ours, "data", ours[1:]),
        lambda: ours.unsqueeze_(0),
        lambda: ours.resize_(3),
        lambda: ours.view(torch.int32),
        lambda: ours.numpy().fill(0),
        lambda: np.from_dlpack(ours),
        lambda: torch.cat((IMAGES, IMAGES), out=ours),
        lambda: ours.as_strided((25, 3, 32, 32), IMAGES.stride()).sum(),
        lambda: ours.__setitem__(torch.tensor([0]), IMAGES[:1].float()),
    ):
        with pytest.raises((RuntimeError, ValueError)):
            call()
    assert torch.equal(ours, IMAGES)


def test_a_write_through_data_reaches_the_images():
    ours = holding(IMAGES)
    ours.data //= 2
    assert torch.equal(ours, IMAGES // 2)


def test_autograd_notices_an_input_that_was_overwritten():
    ours, weight = holding(IMAGES.float()), torch.ones(32, requires_grad=True)
    loss = (ours[0] * weight).sum()
    ours[torch.tensor([0])] = IMAGES[1:2].float()
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def through_torch_save(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("scale", [1, 255.0, 3.3], ids=["uint8", "scaled", "other floats"])
@pytest.mark.parametrize("move", [through_torch_save, lambda value: pickle.loads(pickle.dumps(value)), copy.deepcopy])
def test_saving_keeps_it_compressed_with_its_sharing_and_its_views(move, scale, decoded):
    plain = IMAGES if scale == 1 else IMAGES / scale
    first = holding(plain)
    second = holding(plain.flip(0), share=first)
    assert len(pickle.dumps((first, second))) < len(pickle.dumps(first)) + 500 < plain.nbytes * 0.7
    one, other, view = move((first, second, first[2:4]))
    assert decoded == [] and type(one) is CompressedTensor and one.array._pool is other.array._pool
    assert torch.equal(one, plain) and torch.equal(other, plain.flip(0))
    view.zero_()
    assert not one[3].any() and torch.equal(first, plain)


def test_the_stored_sample_opens():
    saved = torch.load(DATA / "formats" / "tensors_v1.pt", weights_only=True)
    assert torch.equal(saved["bytes"], IMAGES[11:13]) and torch.equal(saved["floats"], IMAGES[11:13] / 3.3)


def rollouts(zeros):
    """The shape of CleanRL's PPO."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    agent = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 4), torch.nn.Flatten(), torch.nn.Linear(196, 1))
    optimizer = torch.optim.Adam(agent.parameters())
    obs, values = zeros((6, 4, 3, 32, 32)).to("cpu"), torch.zeros(6, 4)
    for _ in range(3):
        for step in range(6):
            obs[step] = IMAGES[rng.integers(24, size=4)].float()
            with torch.no_grad():
                values[step] = agent(obs[step] / 255.0).flatten()
        flat = obs.reshape((-1, 3, 32, 32))
        for rows in np.split(rng.permutation(24), 3):
            optimizer.zero_grad()
            (agent(flat[rows] / 255.0).flatten() - values.reshape(-1)[rows] - 1).square().mean().backward()
            optimizer.step()
    return agent.state_dict(), obs


def test_a_rollout_loop_ends_with_the_same_weights():
    (found, obs), (expected, _) = rollouts(CompressedTensor), rollouts(torch.zeros)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert type(obs) is CompressedTensor


@pytest.mark.slow
@pytest.mark.parametrize("index", [slice(1, 3), torch.tensor([3, 0]), (slice(2), ..., 5)], ids=str)
def test_a_write_that_fails_at_any_line_leaves_old_or_new_images(index):
    old = IMAGES[10:14] / 3.3
    new = old.clone()
    new[index] = (IMAGES[:4] / 7.7)[index]
    for line in itertools.count(0, 3):
        ours = holding(old)
        failed = fails_at_line(line, KeyboardInterrupt, partial(ours.__setitem__, index, new[index]))
        assert torch.equal(ours, new) or (failed and torch.equal(ours, old))
        ours[0] = new[1]
        assert_counts(ours.array._pool, ours.array._ids)
        if line and not failed:
            break


def test_threads_that_edit_one_image_lose_nothing():
    ours = CompressedTensor((1, 32, 32), torch.uint8)
    threads = [threading.Thread(target=lambda: [ours[0, 0].add_(1) for _ in range(50)]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ours[0, 0].tolist() == [200] * 32


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_worker_reads_its_copy_until_the_owner_writes(start_method):
    ours = holding(IMAGES).share_memory_() if start_method == "fork" else holding(IMAGES)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start_method}
    loader = DataLoader(TensorDataset(ours), batch_size=12, **options)
    assert torch.equal(torch.cat([batch for (batch,) in loader]), IMAGES)
    ours[0] = 0
    with pytest.raises(RuntimeError, match="written to since"):
        list(loader)


@pytest.mark.slow
@fake_device.isolated
def test_it_takes_data_from_any_device_and_decodes_tiles_on_its_own():
    for plain in (IMAGES[12:], IMAGES[12:] / 255):
        ours = CompressedTensor(plain.shape, plain.dtype).to("fake")
        ours[:6], ours[torch.arange(6, 11).to("fake")], ours[11] = (
            plain[:6].to("fake"),
            plain[6:11].to("fake"),
            plain[11],
        )
        rows = np.arange(12).repeat(8)
        ours[rows]
        with fake_device.counting() as traffic:
            batch = ours[rows]
        assert traffic.waits == 0 and traffic.bytes_sent < batch.nbytes / 50
        assert type(ours) is CompressedTensor and batch.device == ours.device == (ours[0] + 1).device
        assert torch.equal(batch.cpu(), plain[rows]) and torch.equal(ours[2].cpu(), plain[2])
        on_host = CompressedTensor(plain.shape, plain.dtype)
        on_host[:] = plain.to("fake")
        assert torch.equal(on_host, plain)


class Memory(torch.nn.Module):
    def __init__(self, images):
        super().__init__()
        self.register_buffer("images", images)

    def forward(self, rows):
        found = self.images[rows]
        self.images[rows] = found // 2
        return found


TRACERS = {
    "trace": lambda module, rows: torch.jit.trace(module, rows, check_trace=False),
    "script": lambda module, rows: torch.jit.script(module),
    "export": lambda module, rows: torch.export.export(module, (rows,)).module(),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_module_reads_and_writes_the_rows_of_each_call(tracer):
    results = []
    for images in (holding(IMAGES), IMAGES.clone()):
        traced = TRACERS[tracer](Memory(images), torch.tensor([1, 2]))
        results.append([traced(torch.tensor([7, 8])), traced(torch.tensor([8, 9])), images[torch.arange(24)]])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_torch_func_reads_the_rows_that_it_is_given():
    ours, rows = holding(IMAGES), torch.tensor([[7, 8], [3, 0]])
    for transform in (torch.func.functionalize, torch.func.vmap):
        assert torch.equal(transform(lambda rows: ours[rows])(rows), IMAGES[rows])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_what_would_record_wrong_values_raises(monkeypatch):
    ours, rows = holding(IMAGES), torch.tensor([1, 2])
    for read in (lambda rows: ours[rows], lambda rows: ours[1:3] + 1):
        with pytest.raises(RuntimeError, match="as constants"):
            make_fx(read)(rows)
    with pytest.raises(RuntimeError, match="storage"):
        torch.jit.save(torch.jit.script(Memory(ours)), "module.pt")
        torch.jit.load("module.pt")
    monkeypatch.setattr(CompressedTensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        ours[1] + 1
