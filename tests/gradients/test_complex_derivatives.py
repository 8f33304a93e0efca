"""Derivatives of formulas and Python functions with complex inputs, values or insides, against closed forms."""

import numpy as np
import pytest
from support import answer, problem

import tapewire.client as tw

close = np.testing.assert_allclose
Z, X = np.array([0.3 + 0.4j, -1.2 + 0.7j]), np.array([0.5, -1.5])


def literal(x):
    return {"value": np.real(x).tolist(), "imag": np.imag(x).tolist()} if np.iscomplexobj(x) else np.asarray(x).tolist()


def numbers(x):
    return np.array(x["value"], float) + 1j * np.array(x["imag"], float) if isinstance(x, dict) else np.array(x, float)


def post(http, expr, wrt="", route="grad", fields=None, **inputs):
    body = {"expr": expr, "inputs": {name: literal(x) for name, x in inputs.items()}, "wrt": wrt.split()}
    return http.post(f"/v1/{route}", json=body | (fields or {}))


def test_each_kind_of_jacobian_in_both_modes(blocking):
    z, x = blocking.tensor(Z), blocking.tensor(X)
    for jacobian in (tw.jacfwd, tw.jacrev):
        by_z, by_x = jacobian(lambda z, x: abs(z) ** 2 * x, (0, 1))(z, x)
        close(by_z.numpy(), np.diag(2 * Z * X), strict=True)
        close(by_x.numpy(), np.diag(abs(Z) ** 2), strict=True)
        by_z, by_x = jacobian(lambda z, x: tw.sum(tw.exp(1j * x * z)), (0, 1))(z, x)
        close(by_z.numpy(), 1j * X * np.exp(1j * X * Z), strict=True)
        close(by_x.numpy(), 1j * Z * np.exp(1j * X * Z), strict=True)
        close(jacobian(tw.fft)(x.astype("float32")).numpy(), np.complex64([[1, 1], [1, -1]]), strict=True)


def test_a_tape_takes_the_gradient_of_a_complex_target_as_that_of_its_real_part(blocking):
    z = blocking.tensor(Z)
    with blocking.tape(z, persistent=True) as tape:
        w = z**3
    close(tape.gradient(w, z).numpy(), np.conj(3 * Z**2))
    close(tape.gradient(w, z, [1j, 2]).numpy(), np.conj(3 * Z**2) * [1j, 2])
    close(tape.jvp(w, z, [1j, 2]).numpy(), 3 * Z**2 * [1j, 2])
    with pytest.raises(tw.InvalidArgumentError, match="real part"):
        tw.grad(tw.sum)(z)


def test_hessians(http):
    for wrt, other in (("z", X), ("x", Z)):
        reply = answer(post(http, "sum(exp(1j * x * z))", wrt, fields={"hessian": True}, x=X, z=Z))
        close(numbers(reply["hessian"][wrt][wrt]), np.diag(-(other**2) * np.exp(1j * X * Z)))
    # The square of a modulus is smooth at 0, though the modulus is not.
    for expr in ("abs(x[0] + 1j * x[1])^2", "norm([x[0] + 1j * x[1], 1])^2"):
        close(answer(post(http, expr, "x", fields={"hessian": True}, x=[0, 0]))["hessian"]["x"]["x"], 2 * np.eye(2))
    reply = answer(post(http, "sum(real(z^3))", "z", fields={"direction": {"z": literal(1j * X)}}, z=Z))
    close(numbers(reply["hvp"]["z"]), np.conj(6 * Z * 1j * X))
    close(numbers(answer(post(http, "grad(grad(grad(sin)))(z)", z=Z[0]))["value"]), -np.cos(Z[0]))


def test_weights_and_points(http):
    reply = answer(post(http, "z^2", "z", fields={"output_gradient": literal(Z)}, z=Z))
    close(numbers(reply["gradients"]["z"]), np.conj(2 * Z) * Z)
    reply = answer(post(http, "1 / z", "z", fields={"points": [{"z": literal(z)} for z in Z]}))
    close(numbers(reply["gradients"]["z"]), -(Z**-2))


@pytest.mark.parametrize(
    ("expr", "fields", "code", "words"),
    [
        ("z * conj(z)", {}, "INVALID_ARGUMENT", "holomorphic"),
        ("w = z\nfor i in range(3):\n  w = w * abs(w)\nw", {}, "INVALID_ARGUMENT", "holomorphic"),
        ("sum(abs(z))", {"hessian": True}, "INVALID_ARGUMENT", "x + 1j * y"),
        ("abs(z)", {"sparse": True}, "UNIMPLEMENTED", "sparse"),
        ("ode(lambda t, y: y, z, [0, 1])", {}, "INVALID_ARGUMENT", "real numbers"),
        ("integrate(lambda t: z * t, 0, 1)", {}, "INVALID_ARGUMENT", "real numbers"),
        ("maximum(z, 0)", {}, "INVALID_ARGUMENT", "Maximum"),
    ],
)
def test_refusals(http, expr, fields, code, words):
    problem(post(http, expr, "z", fields=fields, z=Z), code, words)


def test_no_identity_of_real_numbers_is_applied(http):
    z = np.array([-1 + 4j, -2 - 7j])
    for expr in ("log(exp(z))", "sqrt(z**2)", "log(z * z)", "log(1 + exp(z))", "sqrt(exp(z))", "sqrt(sum(z**2))"):
        close(numbers(answer(post(http, expr, z=z))["value"]), eval(expr, vars(np) | {"z": z}), err_msg=expr)


def test_a_masked_element_gives_exactly_zero(http):
    reply = answer(post(http, "sum(where(x > 0, abs(log(z)), 0))", "z", x=[0, 1], z=np.array([0, 1j])))
    close(numbers(reply["gradients"]["z"]), [0, -1], atol=1e-15)
    reply = answer(post(http, "imag(sqrt(z))", "z", z=np.complex128(0)))
    assert "sqrt(z)" in reply["warnings"][0]


def test_a_sparse_hessian_with_complex_insides(http):
    expr, x = "sum(abs(x[1:] + 1j * x[:-1])) + abs(rfft(x[:2])[1])^2", np.arange(1.0, 6)
    dense = answer(post(http, expr, "x", fields={"hessian": True}, x=x))["hessian"]["x"]["x"]
    block = answer(post(http, expr, "x", fields={"hessian": True, "sparse": True}, x=x))["hessian"]["x"]["x"]
    assert len(block["values"]) == np.count_nonzero(dense) == 13
    close(block["values"], np.array(dense)[block["rows"], block["cols"]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "expr",
    [
        "exp(z * x)",
        "abs(z) * x",
        "root(lambda u: u^3 - abs(z[0] + x[0] * u / 9), 1) + integrate(lambda t: imag(exp(z[1] * t)), 0, x[0])",
        "ode(lambda t, y: real(z * y * exp(1j * t)), x, [0, 0.3])[-1, 0]",
    ],
)
def test_the_checker_and_the_solvers_agree(http, expr):
    assert answer(post(http, expr, route="check", z=Z, x=X))["ok"]


def test_the_checker_finds_a_missing_conjugate(caller):
    rule = {"do": "function", "name": "g", "params": ["z", "dy"], "expr": "dy * 2 * z"}
    function = {"do": "function", "name": "f", "params": ["z"], "expr": "real(z * z)", "gradient": "g"}
    assert not caller.run(rule, function, {"do": "check", "name": "f", "inputs": {"z": literal(Z)}})[2]["ok"]


def test_python_numbers_are_weak(blocking):
    x = blocking.tensor(X, "float32")
    scaled, formula = (
        blocking.function(lambda x, c: x * c),
        blocking.formula("for k in range(2):\n  x = x * c * (k * 1j + 1)\nx", "x", "c"),
    )
    for found in (x * 2j, x * [2j, 2j], scaled(x, 2j), scaled(x * 1j, 2.0), formula(x, 1 + 1j) / (1 + 1j)):
        close(found.numpy(), np.complex64(X * 2j), 1e-6, 1e-6, strict=True)
    assert (x * np.complex128(1j)).dtype == (x.astype("int8") * 1j).dtype == "complex128"


def test_descent_follows_the_gradient_and_adam_refuses(blocking):
    z = blocking.variable(np.zeros(2, "complex64"))
    optimizer = tw.SGD(z, 0.5)
    with blocking.tape() as tape:
        loss = tw.sum(abs(z - Z.astype("complex64")) ** 2)
    optimizer.step(gradient := tape.gradient(loss, z))
    close(z.numpy(), Z, 1e-6)
    with pytest.raises(tw.InvalidArgumentError, match="Adam"):
        tw.Adam(z).step(gradient)


def test_the_client_checks_a_gradient_by_a_complex_argument(blocking):
    for z in (1 + 2j, np.complex64([1 + 2j, -1j])):
        assert blocking.check_gradient(lambda z: tw.sum(abs(z * (2 - 1j)) ** 3), z).ok
