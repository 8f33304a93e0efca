"""`tapewire fit`: least squares, or with `--minimize` a likelihood."""

import re
import sys
from collections.abc import Sequence

import tapewire.client as tw
from tapewire.app.cli.data_file import split_names
from tapewire.app.cli.estimating import NOT_CONVERGED, estimate, parser_for, print_result
from tapewire.app.cli.model_inputs import read_inputs
from tapewire.wire.errors import InvalidArgumentError, shown

_DESCRIPTION = """Fits a formula to data, and prints estimates, errors and 95% intervals.
The formula gives the residuals; or with --minimize, a negative log-likelihood."""
_EPILOG = """examples:
  tapewire fit 'a*exp(-k*t) - y' --data decay.csv --start a=10 --start k=1
  tapewire fit '-sum(poisson_log_lpmf(n, a + b*x))' --minimize --data counts.csv --start a=0 --start b=0
  tapewire fit '-sum(normal_lpdf(y, m + u[site], s)) - sum(normal_lpdf(u, 0, tau))' --random 'u[site]' \\
    --data plots.csv --start m=0 --start s=1 --start tau=1 --lower s=0 --lower tau=0

It exits with 3 if the fit has not converged, with 2 if the input is at fault, and with 1 if the service is."""
# As R and gnuplot write a model. It is no formula here, and the parser's hint would be about densities.
_EQUATION = re.compile(r"\s*(\w+)\s*[~=]([^=;#\n]+)")


def run(argv: Sequence[str]) -> None:
    parser = parser_for("fit", _DESCRIPTION, _EPILOG)
    parser.add_switch("--minimize", "the formula is a negative log-likelihood, and not residuals")
    parser.add_repeatable("--random", "NAMES", "random effects to integrate out, like 'u[site]'; implies --minimize")
    parser.add_argument("--max-iterations", type=int, metavar="N")
    arguments = parser.read(argv)
    with parser.exiting_on_failure():
        if not (arguments.minimize or arguments.random) and (found := _EQUATION.fullmatch(arguments.formula)):
            residuals = shown(f"{found[2].strip()} - {found[1]}")
            raise InvalidArgumentError(f"fit takes the residuals, which are the model minus the data: {residuals}.")
        inputs = read_inputs(arguments, split_names(",".join(arguments.random)), parser.say)
        own = {"errors": True, "random": inputs.random} if arguments.minimize or inputs.random else {}
        method = tw.Context.minimize if own else tw.Context.fit
        result = estimate(method, arguments, inputs, max_iterations=arguments.max_iterations, **own)
        print_result(result, arguments.json, inputs, {"intervals": result.intervals()})
    if not result.converged:
        sys.exit(NOT_CONVERGED)
