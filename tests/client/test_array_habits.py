"""NumPy's methods, masks, writes and views on tensors; writes to parts of variables; and printing."""

import copy
import weakref

import numpy as np
import pytest

import tapewire.client as tw

X = np.random.default_rng(0).normal(size=(4, 3, 2))
close = np.testing.assert_allclose

METHODS = """
x.mT; x.transpose(); x.transpose(1, 0, 2); x.transpose((2, 0, 1)); x.swapaxes(0, -1); x[:1].squeeze(); x.flatten()
x.ravel(); x.sum(); x.sum((0, 2), 'float32', keepdims=True); x.prod(1); x.mean(-1); x.var(0, ddof=1); x.std(); x.min(1)
x.max(keepdims=True); x.argmin(); x.argmax(1, keepdims=True); (x > 0).all(0); x.round().any(); x.cumsum(1); x.cumprod()
x.clip(-0.5, 0.5); x.clip(max=0); x.round(2); (x * 99).astype('int32').round(-1); x.dot(x[0, 0]); x.diagonal(0, 1, 2)
x.trace(); x.take([1, 5]); x.repeat(2, 0); x.argsort(0); (x > 0).nonzero()[1]; x.copy(); (x * 1j).conj().imag; x.real
divmod(x, 0.3)[1]; x[x > 0]; x[x[..., 0] > 0]; x[:, x[0] > 0]; x[..., [True, False]]; x[[0], x[0, :, 0] > 0]
x[x.sum() > 0]; x[x.sum() < 0, 1]; x[True]; x[None, ..., False]; x[X > 0]; x[x > 99]; x[: (x > 1).sum()]; x[range(2)]
x[x[:, 0, 0] > 0, :, 1]; x.repeat(9)[x.repeat(9) > 0]; x.repeat(9)[X.repeat(9) > 0]; x[1, [[0], [2]], [1, 0]]
x.astype('float32', copy=False); (x * 1j).conjugate()
"""


def test_methods_and_indices_are_numpys(blocking):
    x = blocking.tensor(X)
    for call in METHODS.strip().replace("\n", "; ").split("; "):
        close(eval(call).numpy(), eval(call, {"x": X, "X": X}), 1e-6, err_msg=call, strict=True)
    assert (x.nbytes, x[0, 0, 0].item(), x.tolist(), [1, 2, 3][x[0, 0].argsort()[0] * 0 + 1]) == (
        192,
        X.flat[0],
        X.tolist(),
        2,
    )


def test_numpys_functions_still_give_arrays(blocking):
    x = blocking.tensor(X)
    for name in ["mean", "std", "argmax", "squeeze", "transpose", "round", "cumsum", "real", "sum", "shape"]:
        found, expected = getattr(np, name)(x), getattr(np, name)(X)
        assert type(found) is type(expected)
        close(found, expected)


async def test_what_would_wait_says_so_where_it_cannot(ctx):
    x = ctx.tensor(X)
    with pytest.raises(tw.InvalidArgumentError, match=r"await mask.*tw\.where"):
        x[x > 0]
    with pytest.raises(tw.InvalidArgumentError, match="size="):
        tw.unique(x)
    assert (await x[await (x > 0)].tolist(), await x.max().item(), np.shape(x)) == (X[X > 0].tolist(), X.max(), X.shape)
    close(await x.at[x > 0].multiply(2), np.where(X > 0, 2 * X, X))


def test_a_size_lets_a_trace_find_elements(blocking):
    @blocking.function
    def found(x):
        with pytest.raises(tw.InvalidArgumentError, match="eager"):
            x[x > 0]
        return *tw.nonzero(x > 3, size=5, fill_value=-1), *tw.unique(x, True, True, True, size=4, fill_value=9)

    answers = blocking.read(found(np.array([5, 2, 5, 7])))
    assert [x.tolist() for x in answers] == [[0, 2, 3, -1, -1], [2, 5, 7, 9], [1, 0, 3, 0], [1, 0, 1, 2], [1, 2, 1, 0]]


INDICES = [
    1,
    (slice(1, None), -1),
    (..., slice(None, None, -1)),
    [3, 0, 3, 3, 1, 0],
    ([0, 2, 0], slice(None), [1, 0, 1]),
]
INDICES += [X > 0, (slice(None), X[0] > 0), (True, 2), (slice(0),)]
UFUNCS = {"set": None, "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide}
UFUNCS |= {"min": np.minimum, "max": np.maximum}


def changed(x, index, values, how):
    x = x.copy()
    for place, value in zip(np.arange(x.size).reshape(x.shape)[index].flat, values.flat, strict=True):
        x.flat[place] = UFUNCS[how](x.flat[place], value) if UFUNCS[how] else value
    return x


@pytest.mark.parametrize("how", UFUNCS)
def test_at_counts_every_repeat_and_has_gradients(blocking, how):
    weights = np.cos(np.arange(X.size)).reshape(X.shape)
    for index in INDICES:
        values = np.random.default_rng(1).normal(size=X[index].shape)

        def ours(t, index=index, values=values):
            return getattr((X + t).at[index], how)(values * (1 + t))

        found, pullback = tw.vjp(ours, blocking.tensor(0.0))
        close(found, changed(X, index, values, how), err_msg=repr(index))
        above, below = (changed(X + t, index, values * (1 + t), how) for t in (1e-6, -1e-6))
        close(pullback(weights)[0], np.sum(weights * (above - below)) / 2e-6, 1e-5, 1e-6, err_msg=repr(index))


WRITES = [
    "x[1] = 0; x[x < -1] = 5; x[:, [0, 2]] += 1; x[0, 0] = [7, 8]; x[1:] = x[:-1] * 1",
    "x[0][1] = 3; x.T[1][0, 2] = 4; x[2].reshape(-1)[::3] = 5; x.transpose(1, 2, 0)[::-1][0] = 6",
    "y = x[1:, ::2]; z = x.reshape(6, 4); y[0] = 1; z[-1] = 2; x[2] = 3",
    "y = x[:]; z = x.copy(); y[0] = 1; z[1] = 2",
    "y = x.T.reshape(-1); z = x[[0, 1]]; y[0] = 1; z[0] = 2",
    "y = x.flatten(); z = x[0, 0, 0]; y[1] = 1; x[0] = 2",
    "y = x.take(1, 0); z = copy.copy(x); y[0] = 1; x[0] = 2",
    "y = (x * 2)[1:]; z = y[0]; z[0] = 1",
    "for y in x: y[0] = 1",
    "y = xp.asarray(x, copy=True); z = y[1:]; z *= 2; x = y; x -= 1",
    "i = x[0, 0].argmax(); x[i, :] = 1; x[1:, i] *= 2; x[xp.arange(2)[:, None], xp.arange(3)] += 1",
    "i = x[0, 0].argmax(); y = x[i]; z = x.take(i, 0); x[2, i][0] = 1; x[:, i][1:] = 2; x[i] += 1; z[0] = 3",
    "x = x * (1 + 2j); y = x.real; x.imag[0] = 0; y[1] = 5; x[2] = 1j; z = y.real; z[3] = 4",
    "y = x[:2]; z = x[1:]; rows = list(x); rows[1][0] = 1; rows[3][0] = 2; rows[0][:] = rows[3] + rows[1]",
    "shape = [6, 4]; y = x.reshape(shape); shape[0] = 0; x[0] = 1",
]


@pytest.mark.parametrize("program", WRITES)
@pytest.mark.parametrize("traced", [False, True])
def test_writes_reach_views_as_in_numpy(blocking, program, traced):
    def run(x):
        names = {"x": x, "copy": copy, "xp": x.__array_namespace__()}
        exec(program, names)
        return [names[name] for name in "xyz" if name in names]

    found = (blocking.function(run) if traced else run)(blocking.tensor(X))
    for ours, theirs in zip(blocking.read(found), run(X.copy()), strict=True):
        close(ours, theirs, strict=True)


def test_augmented_assignment_leaves_other_names_alone_and_views_hold_nothing(blocking):
    x = y = blocking.tensor([1.0, 2.0])
    part = x[:1]
    y += np.ones((2, 1))
    part += 1
    assert (x.tolist(), y.shape) == ([1, 2], (2, 2))
    part, whole = x[1:], weakref.ref(x)
    del x
    assert whole() is None and part.tolist() == [2]


def test_a_source_that_is_written_to_is_meant_as_it_was_watched(blocking):
    x, c = blocking.tensor([1.0, 2.0, 3.0]), blocking.tensor(5.0)
    with blocking.tape(x, c) as tape:
        before = x.sum()
        x[0] = c * x[1]
        x[1:][1] = 0
        y = before + (x * x).sum()
    assert blocking.read(tape.gradient(y, [x, c]))[0].tolist() == [1, 105, 1]


def test_a_gradient_by_a_view_survives_writes_or_they_are_refused(blocking):
    whole = blocking.tensor(np.ones((2, 2, 2)))
    x, beside = whole
    with blocking.tape(x) as tape:
        before = x.sum()
        x[0][1] = 3
        beside[0] = 5
        with pytest.raises(tw.FailedPreconditionError, match="view that a tape is watching"):
            whole[0, 1] = 7
        with tape.paused(), pytest.raises(tw.FailedPreconditionError, match="paused"):
            x[0] = 7
        y = before + (x * x).sum()
    assert tape.gradient(y, x).tolist() == [[3, 1], [3, 3]]
    assert whole.tolist() == [[[1, 3], [1, 1]], [[5, 5], [1, 1]]]


def test_a_write_through_a_view_from_before_the_tape_keeps_the_gradient_of_the_rest(blocking):
    x = blocking.tensor(0.0).__array_namespace__().ones((2, 2))
    first, second = x
    with blocking.tape(x) as tape:
        first[0] = 5
        second *= 3
        y = (x * x).sum()
    assert tape.gradient(y, x).tolist() == [[0, 2], [18, 18]]


def test_a_reshape_that_must_not_copy_is_a_view(blocking):
    x = blocking.tensor(np.zeros((2, 2)))
    x.__array_namespace__().reshape(x.T, (4,), copy=False)[1] = 1
    assert x.tolist() == [[0, 0], [1, 0]]


@pytest.mark.parametrize("size", [2, 1 << 20])
async def test_a_read_that_is_under_way_and_a_write_leave_each_other_alone(ctx, size):
    x = tw.zeros(size)
    reading = x.numpy()
    x[0] = 1
    assert (await reading)[0] == 0 and "value" not in repr(x) and await x[0] == 1


def test_a_function_follows_a_write_to_a_mask_that_it_built_in(blocking):
    mask = blocking.tensor(np.array([True, False]))
    total = blocking.function(lambda x: x[mask].sum())
    assert total([1.0, 10.0]).item() == 1
    mask[1] = True
    assert mask.numpy().all() and total([1.0, 10.0]).item() == 11


def test_a_function_follows_a_write_to_what_it_captured(blocking):
    x = blocking.tensor([1.0, 2.0])
    total = blocking.function(lambda: x.sum())
    assert total().item() == 3
    x[0] = 10
    assert total().item() == 12


def test_writes_that_cannot_mean_what_they_say_are_refused(blocking):
    x, v, whole = blocking.tensor(X), blocking.variable(X), blocking.tensor([1, 2], "int32")
    for write, words in [
        (blocking.function(lambda: x[0].__setitem__(0, 1)), "from outside"),
        (lambda: v[0].__setitem__(0, 1), "snapshot"),
        (lambda: v.T.__setitem__(0, 1), "snapshot"),
        (lambda: next(iter(v)).__setitem__(0, 1), "snapshot"),
        (lambda: blocking.tensor(X, name="kept").__setitem__(0, 1), "named"),
        (lambda: whole.__setitem__(0, 1.5), "int32"),
        (lambda: whole.__setitem__(0, x[0, 0, 0]), "astype"),
        (lambda: v.__setitem__(0, np.ones(5)), "does not fit"),
        (lambda: v.scatter_add([4], 1), "out of range"),
    ]:
        with pytest.raises(tw.InvalidArgumentError, match=words):
            write()


@pytest.mark.parametrize("traced", [False, True])
def test_parts_of_a_variable(either_tier, traced):
    v, expected, rows, points = (
        either_tier.variable(X),
        X.copy(),
        np.array([3, -4, 3]),
        np.array([[0, 1], [2, 2], [0, 1]]),
    )
    values = np.random.default_rng(2).normal(size=(3, 3, 2))

    def update(rows, points):
        v[1:, 0].assign(2)
        v[0].assign_add([1, 2])
        v[..., 1].assign_sub(1)
        v[2, ::2] *= 3
        v[v > 2] = 0.5
        for name in ("update", "add", "sub", "mul", "div", "min", "max"):
            getattr(v, f"scatter_{name}")(rows, values + ord(name[1]) / 100)
        for name in ("update", "add", "sub", "min", "max"):
            getattr(v, f"scatter_nd_{name}")(points, values[0] + ord(name[1]) / 100)

    (either_tier.function(update) if traced else update)(either_tier.tensor(rows), either_tier.tensor(points))
    expected[1:, 0] = 2
    expected[0] += [1, 2]
    expected[..., 1] -= 1
    expected[2, ::2] *= 3
    expected[expected > 2] = 0.5
    hows = dict(zip(("update", "add", "sub", "mul", "div", "min", "max"), UFUNCS, strict=True))
    for name, how in hows.items():
        expected = changed(expected, rows, values + ord(name[1]) / 100, how)
    for name in ("update", "add", "sub", "min", "max"):
        expected = changed(expected, tuple(points.T), values[0] + ord(name[1]) / 100, hows[name])
    close(v, expected)


@pytest.mark.parametrize("traced", [False, True])
def test_a_part_is_written_in_place_and_a_bad_index_writes_nothing(blocking, traced):
    v = blocking.variable(tw.zeros((50_000, 8)))

    def update(i):
        v.scatter_add(i, 1.0)
        v[5, 2:] = 7

    run = blocking.function(update) if traced else update
    for _ in range(4):
        run(blocking.tensor([1, 1], "int64"))
        blocking.sync()
    assert blocking.stats()["bytes_peak"] == v.nbytes
    run(blocking.tensor([1, 50_000], "int64"))
    with pytest.raises(tw.InvalidArgumentError, match="out of range"):
        blocking.sync()
    assert v.sum().item() == 4 * 16 + 42


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_part_of_a_variable_on_replicas(url, mirrored):
    with tw.connect_blocking(url, replicas=2) as ctx:
        v = ctx.variable(tw.replicate(np.zeros(3)), mirrored=mirrored)
        v[1:].assign(2)
        v.scatter_add([0, 0], 1.5)
        assert tw.shards(v[:] * tw.replicate(1.0))[1].tolist() == [3, 2, 2]


def test_print_and_format_show_the_value(blocking):
    x, large = blocking.tensor(X) * 1, np.arange(12_000.0).reshape(3, 400, 10)
    assert (f"{x.sum():.2f}", f"{x.argmax():03d}", str(x), f"{x}") == (
        f"{X.sum():.2f}",
        f"{X.argmax():03d}",
        *[str(X)] * 2,
    )
    assert repr(blocking.variable([1.5, 2])).endswith("value=[1.5, 2. ])")
    assert str(blocking.tensor(large % 7) + 0) == str(large % 7)
    assert "error='CheckNumerics" in str(tw.ops.CheckNumerics(x / 0))
    with pytest.raises(tw.InvalidArgumentError):
        blocking.sync()
    shown = []
    blocking.function(lambda x: shown.append(str(x)))(x)
    assert shown[0].endswith("device='cpu')")


def test_print_waits_neither_in_a_callback_nor_after_the_end(url):
    def callback():
        with pytest.raises(tw.FailedPreconditionError, match="callback"):
            x.numpy()
        return str(x)

    with tw.connect_blocking(url) as ctx:
        x = ctx.tensor(1.5) * 2
        assert ctx._session.portal.call(callback).endswith("device='cpu')")  # where `progress` is called
        x.numpy()
    assert str(x).endswith("value=3.)")
