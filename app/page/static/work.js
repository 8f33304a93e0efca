// The user's work as plain data: it outlasts a reload, and a look at an example. It never holds the key.

import { restoreLanguage, saveLanguage } from "./code.js";
import { lostData, restoreData, saveData } from "./data.js";
import { button, byId } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { restoreInputs, saveInputs } from "./inputs.js";
import { restorePlot, savePlot } from "./plot.js";
import { readStored, store } from "./storage.js";
import { restoreTask, saveTask } from "./task.js";

const WORK_ITEM = "tapewire work";

const back = byId("back-to-work");
// The example on show as it was opened, in JSON, and the work that it took the place of.
let untouched = "";
let setAside = null;

function save() {
  return { formula: byId("formula").value, inputs: saveInputs(), data: saveData(), plot: savePlot(), task: saveTask() };
}

const isUntouched = () => JSON.stringify(save()) === untouched;

function restore({ formula, inputs, data, plot, task }) {
  byId("formula").value = formula;
  restoreInputs(inputs);
  restoreData(data);
  restorePlot(plot);
  restoreTask(task);
}

function putAside(work) {
  setAside = work;
  back.hidden = !work;
}

function openExample({ formula, inputs, bounds = {}, columns = [], csv, plot = {}, task }) {
  const given = Object.entries(inputs).map(([name, text]) => [name, { text, origin: "example", bounds: bounds[name] }]);
  restore({ formula, inputs: [...given, ...columns.map((name) => [name, {}])], data: { csv }, plot, task });
  untouched = JSON.stringify(save());
}

function keep(opening) {
  const kept = { work: save(), setAside, isUntouched: isUntouched(), language: saveLanguage() };
  const withoutData = (work) => work && { ...work, data: work.data.csv || work.data.file ? lostData(work.data.file?.name) : {} };
  const lighter = { ...kept, setAside: withoutData(setAside) };
  const isAsOpened = !setAside && JSON.stringify([kept.work, kept.language]) === opening;
  // The tab has room for a few megabytes. The data goes first, since it can be chosen again.
  const choices = [kept, lighter, { ...lighter, work: withoutData(kept.work) }];
  choices.some((choice) => store(WORK_ITEM, isAsOpened ? "" : JSON.stringify(choice)));
}

/** Opens the work that the tab has kept, or else the first example. `onExample` is called when one is chosen. */
export function startWork(onChange, onExample) {
  for (const [name, example] of Object.entries(EXAMPLES)) {
    const open = () => {
      if (!isUntouched()) putAside(save());
      openExample(example);
      onExample();
    };
    back.before(button(open, name));
  }
  back.addEventListener("click", () => {
    restore(setAside);
    putAside(null);
    byId("formula").focus();
    onChange();
  });

  const [first] = Object.values(EXAMPLES);
  openExample(first);
  const opening = JSON.stringify([save(), saveLanguage()]);
  try {
    const kept = JSON.parse(readStored(WORK_ITEM));
    if (kept) {
      restore(kept.work);
      restoreLanguage(kept.language);
      putAside(kept.setAside);
      untouched = kept.isUntouched ? JSON.stringify(save()) : "";
    }
  } catch {
    // Another version of the page may have kept it.
    openExample(first);
  }
  addEventListener("pagehide", () => keep(opening));
  // A phone may close a hidden tab without another event.
  document.addEventListener("visibilitychange", () => document.hidden && keep(opening));
  onChange();
}
