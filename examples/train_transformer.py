"""Trains a small transformer to continue a text, one character at a time, and then lets it write."""

import argparse
from pathlib import Path

import numpy as np
from tqdm import trange

import tapewire.client as tw

LAYERS, HEADS, WIDTH, LENGTH, BATCH = 2, 4, 64, 32, 32
MANUAL = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))


def read_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, default=MANUAL, help="UTF-8 text (default: Tapewire's manual)")
    parser.add_argument("--steps", type=int, default=300, help="try 10,000 for real words (default: %(default)s)")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="where the service is (default: %(default)s)")
    return parser.parse_args()


def initial_weights(rng, letters):
    shapes = {"letters": (letters, WIDTH), "places": (LENGTH, WIDTH), "head": (WIDTH, letters)}
    for i in range(LAYERS):
        shapes |= {f"qkv{i}": (WIDTH, 3 * WIDTH), f"mix{i}": (WIDTH, WIDTH)}
        shapes |= {f"up{i}": (WIDTH, 4 * WIDTH), f"down{i}": (4 * WIDTH, WIDTH)}
    return {name: rng.normal(0, 0.05, shape).astype(np.float32) for name, shape in shapes.items()}


def logits(weights, text, dropout=0.0):
    """For [batch, LENGTH] letters, the scores of the letter that follows each."""
    x = weights["letters"][text] + weights["places"]
    for i in range(LAYERS):
        heads = (tw.layer_norm(x) @ weights[f"qkv{i}"]).reshape(*text.shape, 3, HEADS, -1)
        seen = tw.attention(*tw.transpose(heads, (2, 0, 3, 1, 4)), causal=True)
        x = x + tw.transpose(seen, (0, 2, 1, 3)).reshape(x.shape) @ weights[f"mix{i}"]
        x = x + tw.dropout(tw.gelu(tw.layer_norm(x) @ weights[f"up{i}"]) @ weights[f"down{i}"], dropout)
    return tw.layer_norm(x) @ weights["head"]


def loss(weights, passages, dropout=0.0):
    scores = logits(weights, passages[:, :-1], dropout)
    return tw.ops.SparseSoftmaxCrossEntropyWithLogits(scores, passages[:, 1:])[0].mean()


def passages(rng, text, count):
    return text[rng.integers(len(text) - LENGTH, size=(count, 1)) + np.arange(LENGTH + 1)]


def train(ctx, weights, text, steps, rng):
    rate = tw.schedules.cosine_decay(0.01, total_steps=steps, warmup_steps=steps // 10)
    optimizer = tw.AdamW(weights, rate, weight_decay=0.01, clip_norm=1.0)

    @ctx.function
    def step(batch):
        value, gradients = tw.value_and_grad(loss)(weights, batch, 0.05)
        optimizer.step(gradients)
        return value

    with trange(steps, unit="step") as progress:
        for count in progress:
            value = step(passages(rng, text, BATCH))
            if count % 10 == 0:  # the steps between are never waited for
                progress.set_postfix(loss=f"{value:.3f}")


def continued(ctx, weights, start, count, rng):
    last_scores, text = ctx.function(lambda recent: logits(weights, recent[None])[0, -1]), list(start)
    for _ in range(count):
        scores = last_scores(np.array(text[-LENGTH:])).numpy()
        text.append(np.argmax(scores / 0.7 + rng.gumbel(size=scores.shape)))
    return text


def main(options):
    whole = "\n".join(path.read_text(encoding="utf-8-sig") for path in options.files)
    if len(whole) < 20 * LENGTH:
        raise SystemExit(f"the text has {len(whole)} characters, and needs at least {20 * LENGTH}")
    letters, text, counts = np.unique(list(whole), return_inverse=True, return_counts=True)
    seen, held_out = np.split(text, [len(text) * 9 // 10])
    rng = np.random.default_rng(0)
    with tw.connect_blocking(options.url) as ctx:
        weights = {name: ctx.variable(array) for name, array in initial_weights(rng, len(letters)).items()}
        train(ctx, weights, seen, options.steps, rng)
        found = loss(weights, ctx.tensor(passages(rng, held_out, 256))).item()
        print("".join(letters[continued(ctx, weights, held_out[:LENGTH], 200, rng)]))
    by_counts = -np.log(counts[held_out] / len(text)).mean()
    print(f"\nheld-out loss: {found:.2f} nats a character, against {by_counts:.2f} from the letters' frequencies alone")
    if found > 0.85 * by_counts:
        raise SystemExit("it has learnt too little")


if __name__ == "__main__":
    main(read_options())
