"""What ONNX's node tests leave out: old opsets, control flow, local functions, random draws and scikit-learn."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_support import DATA, define, load, model
from scipy import special
from support import answer, problem

import tapewire.client as tw

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
OLD = {
    "y = Softmax(x)": special.softmax(X, (1, 2)),
    "y = Clip <min = -0.5> (x)": np.maximum(X, -0.5),
    "y = Slice <starts = [1], ends = [100], axes = [2]> (x)": X[..., 1:],
    "y = Pad <pads = [0, 0, 1, 0, -1, 0], value = 7.0> (x)": np.pad(
        X[:, :2], [(0, 0), (0, 0), (1, 0)], constant_values=7
    ),
    "z, y = Split <axis = 2, split = [1, 3]> (x)": X[..., 1:],
    "z = Unsqueeze <axes = [0, 4]> (x)  y = Squeeze <axes = [0]> (z)": X[..., None],
    "y = ReduceSum <axes = [0, 2], keepdims = 0> (x)": X.sum((0, 2)),
    "y, z = TopK <k = 2> (x)": -np.sort(-X)[..., :2],
    "s = Constant <value = float[3] {1, 1, 2}> ()  y = Upsample(x, s)": X.repeat(2, 2),
    "y = Dropout <ratio = 0.5> (x)": X,
}


@pytest.mark.parametrize("nodes", OLD)
def test_opset_9_has_its_own_meanings(blocking, nodes):
    function = load(blocking, model(f"g (float[2, 3, 4] x) => (float[] y) {{ {nodes} }}", opset=9))
    np.testing.assert_allclose(function(X).numpy(), OLD[nodes], rtol=1e-5)


def test_a_scale_means_the_fraction_that_it_was_rounded_from(blocking):
    text = """g (float[N] x, float[1] s) => (float[M] y) {
        y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, "", s)
    }"""
    function = load(blocking, model(text))
    assert function(np.arange(9), [1 / 3]).numpy().tolist() == [0, 3, 6]
    assert function(np.arange(10), [0.7]).shape == (7,)


def slope(context, function, x, *others):
    x = context.tensor(x, "float32")
    with context.tape(x) as tape:
        y = function(x, *others)
    return context.read([y, tape.gradient(y, x)])


def test_a_branch_on_data_is_one_plan_and_has_a_gradient(caller):
    text = """g (float x) => (float y) {
        zero = Constant <value = float {0}> ()  c = Greater(x, zero)
        y = If <then_branch = t () => (float r) { r = Log(x) }, else_branch = e () => (float r) { r = Mul(x, x) }> (c)
    }"""
    answer(define(caller, model(text)))
    for x, expected in (4, 0.25), (-3, -6):
        assert answer(caller.post("/functions/f/grad", inputs={"x": x}, wrt=["x"]))["gradients"] == {"x": expected}


def test_a_branch_on_a_shape_may_change_the_rank(blocking):
    text = """g (float[N, M] x) => (float[] y) {
        s = Shape <start = 1> (x)  c = Equal(s, one)
        y = If <then_branch = t () => (float[N] r) { r = Squeeze(x, one) },
                else_branch = e () => (float[N, M] r) { r = Identity(x) }> (c)
    }"""
    function = load(blocking, model(text, one=[1]))
    assert [function(np.ones(shape)).numpy().shape for shape in [(3, 1), (3, 2)]] == [(3,), (3, 2)]


def test_a_loop_stops_at_its_condition_or_its_count(blocking):
    text = """g (float x, int64 n) => (float y) {
        go = Less(x, limit)
        y = Loop <body = b (int64 i, bool c, float v) => (bool more, float w) {
            w = Mul(v, x)  more = Less(w, limit)
        }> (n, go, x)
    }"""
    function = load(blocking, model(text, limit=np.float32(100)))
    assert slope(blocking, function, 3, 50) == [243, 5 * 81]
    assert slope(blocking, function, 3, 1) == [9, 6]
    assert slope(blocking, function, 200, 50) == [200, 1]


def test_a_loop_stacks_values_for_the_count_of_each_call(blocking):
    text = """g (float x, int64 n) => (float[N] powers) {
        last, powers = Loop <body = b (int64 i, bool c, float v) => (bool more, float w, float kept) {
            w = Mul(v, x)  more = Identity(c)  kept = Identity(v)
        }> (n, "", x)
    }"""
    function = load(blocking, model(text))
    for count in 3, 0, 4:
        powers, gradient = slope(blocking, function, 2, count)
        assert powers.tolist() == [2, 4, 8, 16][:count]
        assert gradient == sum([1, 4, 12, 32][:count])


def test_a_loop_whose_carry_grows_is_written_out(blocking):
    text = """g (float[1] x, int64 n) => (float[N] y) {
        y = Loop <body = b (int64 i, bool c, float[M] v) => (bool more, float[K] w) {
            twice = Add(v, v)  w = Concat <axis = 0> (v, twice)  more = Identity(c)
        }> (n, "", x)
    }"""
    y, gradient = slope(blocking, load(blocking, model(text)), [1], 2)
    assert (y.tolist(), gradient.tolist()) == ([1, 2, 2, 4], [9])


def test_sequences_exist_within_a_model(blocking):
    text = """g (float[3, 2] x) => (float[2, 2] y) {
        rows = SplitToSequence <keepdims = 0> (x)  last = SequenceAt(rows, end)  fewer = SequenceErase(rows, zero)
        none = SequenceErase(fewer)  both = SequenceInsert(none, last, zero)
        y = ConcatFromSequence <axis = 0, new_axis = 1> (both)
    }"""
    x = np.arange(6).reshape(3, 2)
    assert load(blocking, model(text, end=-1, zero=0))(x).numpy().tolist() == [[4, 5], [2, 3]]


def test_a_models_own_functions_pass_attributes_on(blocking):
    text = """g (float[2] x) => (float[2] y) { a = own.Outer <slope = 0.25> (x)  y = own.Inner(a) }
    <domain: "own", opset_import: ["": 18, "own": 1]>
    Outer <slope> (x) => (y) { y = own.Inner <factor: float = @slope> (x) }
    <domain: "own", opset_import: ["": 18]>
    Inner <factor: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @factor> (x) }"""
    assert load(blocking, model(text))([-8, 8]).numpy().tolist() == [-1, 8]


def test_a_shape_is_read_at_each_call_and_is_not_differentiated(caller):
    answer(
        define(caller, model("g (float[4] x, float[2] s) => (float[] y) { n = Cast <to = 7> (s)  y = Reshape(x, n) }"))
    )
    for shape in [2, 2], [4, 1]:
        found = answer(caller.post("/functions/f/grad", inputs={"x": [1, 2, 3, 4], "s": shape}))
        assert list(np.shape(found["value"])) == shape
    reply = caller.post("/functions/f/grad", inputs={"x": [1, 2, 3, 4], "s": [2, 2]}, wrt=["s"])
    problem(reply, "INVALID_ARGUMENT", "Reshape node 'y'", "decides a shape")


def test_an_index_out_of_range_names_its_node(blocking):
    function = load(blocking, model("g (float[3] x, int64[1] i) => (float[1] picked) { picked = Gather(x, i) }"))
    assert function([1, 2, 3], [-3]).numpy() == [1]
    with pytest.raises(tw.InvalidArgumentError, match="Gather node 'picked'"):
        function([1, 2, 3], [3]).numpy()
    with pytest.raises(tw.InvalidArgumentError):
        blocking.sync()


def test_an_lstm_stops_each_sequence_at_its_length(blocking):
    rng = np.random.default_rng(1)
    w, r, x = (rng.normal(size=shape).astype(np.float32) for shape in [(2, 8, 3), (2, 8, 2), (4, 2, 3)])
    text = """g (float[T, N, 3] x, int32[N] n) => (float[] y, float[] h) {
        y, h = LSTM <hidden_size = 2, direction = "bidirectional"> (x, w, r, "", n)
    }"""
    function = load(blocking, model(text, w=w, r=r))
    (y, h), (short_y, short_h) = blocking.read([function(x, [4, 2]), function(x[:2, 1:], [2])])
    np.testing.assert_allclose(y[:2, :, 1:], short_y, atol=1e-6)
    np.testing.assert_allclose(h[:, 1:], short_h, atol=1e-6)
    assert not y[2:, :, 1].any()


def test_bfloat16_is_read_as_float32_and_a_cast_to_it_rounds(blocking):
    found = model("g (float[3] x) => (float[3] y) { b = Cast <to = 16> (x)  z = Mul(b, w)  y = Cast <to = 1> (z) }")
    found.graph.initializer.append(helper.make_tensor("w", TensorProto.BFLOAT16, [3], [1, 1, -2]))
    function = load(blocking, found, trainable=True)
    assert function.weights["w"].dtype == np.float32
    assert function([1 + 2**-8, 1 + 3 * 2**-8, 0.1]).numpy().tolist() == [1, 1 + 2**-6, -0.2001953125]


def test_the_erfc_that_keras_writes_is_understood(blocking):
    y, gradient = slope(blocking, load(blocking, model("g (float[2] x) => (float[2] y) { y = Erfc(x) }")), [0.5, 6])
    np.testing.assert_allclose(y, special.erfc([0.5, 6]), rtol=1e-5)
    np.testing.assert_allclose(gradient, -2 / np.sqrt(np.pi) * np.exp([-0.25, -36]), rtol=1e-5)


def test_a_part_with_no_name_still_takes_its_share(blocking):
    assert load(blocking, model('g (float[2] x) => (float[] y) { y, "" = Split(x) }'))([1, 2]).numpy().tolist() == [1]


def test_an_empty_batch_is_resized(blocking):
    function = load(blocking, model('g (float[N, 2] x) => (float[] y) { y = Resize(x, "", "", s) }', s=[0, 4]))
    assert function(np.ones((0, 2))).numpy().shape == (0, 4)


@pytest.mark.parametrize(
    ("node", "mean", "deviation"),
    [
        ("RandomNormal <shape = [4000], mean = 3.0, scale = 2.0> ()", 3, 2),
        ("RandomNormalLike(x)", 0, 1),
        ("RandomUniform <shape = [4000]> ()", 0.5, 12**-0.5),
        ("RandomUniformLike <low = -1.0, high = 5.0> (x)", 2, 3**0.5),
        ("Bernoulli(x)", 0.2, 0.4),
        ("Dropout(x, ratio, training)", 0.2, 0.1),
    ],
)
def test_each_call_draws_afresh(blocking, node, mean, deviation):
    file = model(f"g (float[N] x) => (float[N] y) {{ y = {node} }}", ratio=np.float32(0.2), training=True)
    function = load(blocking, file)
    first, second = blocking.read([function(np.full(4000, 0.2)) for _ in range(2)])
    assert first.dtype == np.float32
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.12 * deviation)  # 7 sigma
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.12


def test_a_dropouts_gradient_has_the_mask_of_its_value(blocking):
    text = 'g (float[N] x) => (float[N] y) { y = Dropout(x, "", training) }'
    y, gradient = slope(blocking, load(blocking, model(text, training=True)), np.ones(100))
    assert set(y) == {0, 2}
    assert y.tolist() == gradient.tolist()


def test_a_loop_does_not_repeat_one_draw(caller):
    text = """g (float x, int64 n) => (float y) {
        y = Loop <body = b (int64 i, bool c, float v) => (bool c, float w) { w = RandomNormalLike(v) }> (n, "", x)
    }"""
    problem(define(caller, model(text)), "UNIMPLEMENTED", "within a loop")


SKLEARN = np.load(DATA / "sklearn.npz")


@pytest.mark.parametrize("name", sorted(set(SKLEARN) - {"x"}))
def test_a_scikit_learn_model_predicts_the_same(blocking, name):
    results = blocking.read(blocking.load_onnx(DATA / f"sklearn-{name}.onnx")(SKLEARN["x"]))
    if isinstance(results, tuple):
        labels, results = results
        assert labels.tolist() == (10 * SKLEARN[name].argmax(1)).tolist()
    np.testing.assert_allclose(results, SKLEARN[name].reshape(results.shape), rtol=1e-4, atol=1e-5)


def test_a_linear_models_coefficients_are_trained(blocking):
    text = "g (float[N, 2] x) => (float[N, 1] y) { y = ai.onnx.ml.LinearRegressor <coefficients = [2.0, 3.0]> (x) }"
    function = load(blocking, model(text), trainable=True)
    with blocking.tape() as tape:
        y = function([[1, 10], [2, 20]])
    assert y.numpy().tolist() == [[32], [64]]
    assert tape.gradient(y, function.weights["LinearRegressor.coefficients"]).numpy().tolist() == [3, 30]
