// Arranges a graph in layers, so that every edge runs forward and few of them cross.

const SWEEPS = 4;

/**
 * Gives `layers` of places, each with its `node` and an `offset` across the flow, counted in lanes, and `edges`,
 * each the places that it runs through. An edge that skips a layer has a place there with no node.
 * `breadthOf(node)` is the number of lanes that a node takes.
 */
export function layOut(nodes, breadthOf) {
  // As late as can be, which puts an input next to its first use.
  const depths = nodes.map(() => 0);
  for (let i = nodes.length - 1; i >= 0; i--) {
    for (const source of nodes[i].reads) depths[source] = Math.max(depths[source], depths[i] + 1);
  }
  const last = Math.max(...depths);
  const layers = Array.from({ length: last + 1 }, () => []);
  const newPlace = (layer, node) => {
    const place = { node, layer, offset: 0, breadth: node ? breadthOf(node) : 0.3, before: [], after: [] };
    layers[layer].push(place);
    return place;
  };
  const join = (source, target) => {
    source.after.push(target);
    target.before.push(source);
  };
  // All the edges from one node share a trunk.
  const trunks = nodes.map((node, i) => [newPlace(last - depths[i], node)]);
  const edges = nodes.flatMap((node, i) =>
    node.reads.map((source, operand) => {
      const [trunk, target, length] = [trunks[source], trunks[i][0], depths[source] - depths[i]];
      while (trunk.length < length) {
        trunk.push(newPlace(trunk.at(-1).layer + 1, null));
        join(...trunk.slice(-2));
      }
      join(trunk[length - 1], target);
      return { places: [...trunk.slice(0, length), target], operand };
    }),
  );
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    for (const layer of layers.toReversed()) settle(layer, (place) => place.after.map((next) => slot(place, next)));
    for (const layer of layers) settle(layer, (place) => place.before.map(({ offset }) => offset));
  }
  return { layers, edges };
}

/** A nudge, so that operands come in their order where nothing else decides. */
const slot = (place, next) => next.offset + (next.before.indexOf(place) - (next.before.length - 1) / 2) * 0.9;

const mean = (numbers) => numbers.reduce((sum, number) => sum + number, 0) / numbers.length;

/** Moves each place as near to the mean of its neighbours as it can go without overlap. */
function settle(layer, neighbours) {
  const wanted = new Map(layer.map((place) => [place, neighbours(place).length ? mean(neighbours(place)) : place.offset]));
  layer.sort((a, b) => wanted.get(a) - wanted.get(b));
  // Less the room that those before it take, the offsets must only not decrease: runs that do are averaged.
  const runs = [];
  let taken = 0;
  for (const place of layer) {
    place.offset = taken + place.breadth / 2;
    taken += place.breadth;
    let run = { places: [place], shifts: [wanted.get(place) - place.offset] };
    while (runs.length && mean(runs.at(-1).shifts) > mean(run.shifts)) {
      const earlier = runs.pop();
      run = { places: [...earlier.places, ...run.places], shifts: [...earlier.shifts, ...run.shifts] };
    }
    runs.push(run);
  }
  for (const { places, shifts } of runs) for (const place of places) place.offset += mean(shifts);
}
