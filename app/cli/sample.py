"""`tapewire sample`."""

import sys
from collections.abc import Sequence

import numpy as np

import tapewire.client as tw
from tapewire.app.cli.estimating import NOT_CONVERGED, estimate, parser_for, print_result
from tapewire.app.cli.model_inputs import read_inputs

_DESCRIPTION = "Draws with NUTS from the distribution whose log density is the formula, and prints a summary."
_EPILOG = """example:
  tapewire sample 'sum(normal_lpdf(y, a + b*x, s)) + exponential_lpdf(s, 1)' --data points.csv \\
    --start a=0 --start b=0 --start s=1 --lower s=0

It exits with 3 if there are divergences or the chains are not seen to agree, with 2 if the input is at fault,
and with 1 if the service is."""
_MOST_R_HAT = 1.01


def run(argv: Sequence[str]) -> None:
    parser = parser_for("sample", _DESCRIPTION, _EPILOG)
    add = parser.add_argument
    add("--chains", type=int, metavar="N", help="default: 4")
    add("--warmup", type=int, metavar="N", help="draws that tune each chain, and are left out (default: 1000)")
    add("--draws", type=int, metavar="N", help="of each chain (default: 1000)")
    add("--target-accept", type=float, metavar="P", help="nearer 1 takes smaller steps (default: 0.8)")
    add("--seed", type=int, metavar="N", help="gives the same draws again")
    parser.add_switch("--no-draws", "leave the draws out of the JSON")
    arguments = parser.read(argv)
    own = {name: getattr(arguments, name) for name in ("chains", "warmup", "draws", "target_accept", "seed")}
    with parser.exiting_on_failure():
        inputs, keep_draws = read_inputs(arguments, (), parser.say), arguments.json and not arguments.no_draws
        result = estimate(tw.Context.sample, arguments, inputs, keep_draws=keep_draws, **own)
        print_result(result, arguments.json, inputs, {})
    if result.divergences or not _chains_agree(result):
        sys.exit(NOT_CONVERGED)


def _chains_agree(posterior: tw.Posterior) -> bool:
    """What is constant has no r_hat, and neither have chains that are too short or never moved."""
    r_hats = np.concatenate([np.ravel(found["r_hat"]) for found in posterior.summary.values()])
    return not (np.isnan(r_hats).all() or (r_hats > _MOST_R_HAT).any())
