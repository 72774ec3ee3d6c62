// Evaluated in the page by test_merging.py. For each seed, three simulated tabs edit one project on the real server
// while requests and responses are lost and tabs close. At the end, every edit must be in the stored project, or have
// been replaced by an edit that was made knowing it, or be named in a notice. Every edit writes a unique value.
async (seeds) => {
  const { requestJson } = await import("./api.js");
  const { adaptPaths, assignControls, listControls } = await import("./controls.js");
  const { ProjectSync } = await import("./project-sync.js");
  const { createEmptyState } = await import("./store.js");
  const { generateId, isDeepEqual } = await import("./values.js");
  const ACTION_COUNT = 50;
  const SIZE = [1000, 1000];
  const totals = { failures: [], kept: 0, named: 0, recovered: 0, lostResponses: 0 };

  /** The values that edits write, by key. A path's x identifies it, and its y is its value, in both directions. */
  function readValues(state) {
    const values = { frames: state.settings.frames, ease: state.ease };
    for (const control of listControls(state)) values[control.id] = control.curve ?? control.points[0][1];
    return values;
  }

  async function runSequence(seed) {
    let randomState = seed * 7919;
    function getRandomIndex(count) {
      randomState = (randomState * 48271) % 2147483647;
      return randomState % count;
    }
    const images = [..."abc"].map((key) => ({ key, name: key, file: key.repeat(16), width: SIZE[0], height: SIZE[1] }));
    const initialStep = { label: "starting", state: { ...createEmptyState(), images } };
    const { id } = await requestJson("projects", { name: `Seed ${seed}`, initial_step: initialStep });
    const backups = new Map();
    const storage = {
      get length() {
        return backups.size;
      },
      key: (index) => [...backups.keys()][index],
      getItem: (key) => backups.get(key) ?? null,
      setItem: (key, value) => backups.set(key, value),
      removeItem: (key) => backups.delete(key),
    };
    const tabs = [];
    const edits = []; // { key, value, isReplaced }; the value of a deletion is undefined
    const notices = []; // { text, editCount }
    const namePatterns = { frames: /the number of frames/, ease: /the clip's timing/ };
    let network = "up";

    async function request(path, body, options) {
      if (network === "down") throw new Error("outage");
      const result = await requestJson(path, body, options);
      if (network !== "lossy" || !body) return result;
      totals.lostResponses += 1;
      throw new Error("outage");
    }

    async function openTab() {
      const tab = new ProjectSync(id, {}, {
        request,
        storage,
        maxSteps: 4,
        listOpenTabs: () => tabs.map(({ tabId }) => tabId),
        waitUntilIdle() {},
        onReplace() {},
        onNotice: (text) => notices.push({ text, editCount: edits.length }),
      });
      tab.load(await requestJson(`projects/${id}`));
      return tab;
    }

    async function synchronize(tab, revision) {
      await tab.synchronize(revision).catch((error) => {
        if (error.message !== "outage") throw error;
      });
    }

    function editState(state, value) {
      let controls = listControls(state);
      const target = controls[getRandomIndex(controls.length || 1)];
      const pairIndex = getRandomIndex(2);
      const pair = [state.images[pairIndex].key, state.images[pairIndex + 1].key];
      const newControl = { id: generateId(), pair, size: SIZE };
      const kind = getRandomIndex(10);
      if (kind === 0) state.settings.frames = value;
      else if (kind === 1) state.ease = value;
      else if (kind === 2) {
        const newImages = state.images.toReversed();
        controls = adaptPaths(controls, state.images, newImages);
        state.images = newImages;
      } else if (kind === 3 || !target) {
        controls.push({ ...newControl, points: [[value, value], [value, value]] });
        namePatterns[newControl.id] = new RegExp(`the path from \\(${value},`);
      } else if (kind === 4) {
        controls.push({ ...newControl, mask: "", curve: value, number: value });
        namePatterns[newControl.id] = new RegExp(`object ${value}\\b`);
      } else if (kind === 5) controls = controls.filter((control) => control !== target);
      else if (target.points) target.points = target.points.map(([x]) => [x, value]);
      else target.curve = value;
      assignControls(state, controls);
    }

    function commitRandomEdit({ history }, value) {
      const oldState = history.steps[history.index].state;
      const state = structuredClone(oldState);
      editState(state, value);
      const [oldValues, newValues] = [oldState, state].map(readValues);
      for (const key of Object.keys({ ...oldValues, ...newValues })) {
        if (oldValues[key] === newValues[key]) continue;
        for (const edit of edits) edit.isReplaced ||= edit.key === key && edit.value === oldValues[key];
        edits.push({ key, value: newValues[key] });
      }
      history.steps = [...history.steps, { id: generateId(), label: `edit ${value}`, state }].slice(-4);
      history.index = history.steps.length - 1;
    }

    for (let index = 0; index < 3; index++) tabs.push(await openTab());
    for (let action = 0; action < ACTION_COUNT; action++) {
      const tabIndex = getRandomIndex(tabs.length);
      const kind = getRandomIndex(10);
      if (kind < 2) {
        network = ["up", "up", "down", "lossy"][getRandomIndex(4)];
      } else if (kind === 2) {
        tabs[tabIndex].close();
        tabs[tabIndex] = await openTab();
      } else if (kind === 3) {
        await synchronize(tabs[tabIndex], "polled");
      } else {
        commitRandomEdit(tabs[tabIndex], 100 + action);
        await synchronize(tabs[tabIndex]);
      }
    }
    network = "up";
    for (const tab of [...tabs, ...tabs]) await synchronize(tab, "polled");

    const { steps, current } = await requestJson(`projects/${id}`);
    const finalValues = readValues(steps[current].state);
    for (const [editIndex, { key, value, isReplaced }] of edits.entries()) {
      const isNamed = notices.some(({ text, editCount }) => editCount > editIndex && namePatterns[key].test(text));
      if (finalValues[key] === value) totals.kept += 1;
      else if (isReplaced) continue;
      else if (isNamed) totals.named += 1;
      else totals.failures.push(`seed ${seed}: ${namePatterns[key]} = ${value} was lost without a notice`);
    }
    const hasConverged = tabs.every(({ history }) => isDeepEqual(history.steps[history.index].state, steps[current].state));
    if (!hasConverged || backups.size) totals.failures.push(`seed ${seed}: the tabs differ, or backups remain`);
    totals.recovered += notices.filter(({ text }) => text.startsWith("Recovered")).length;
    await requestJson(`projects/${id}`, { deleted: true }, { method: "PATCH" });
  }

  for (const seed of seeds) await runSequence(seed);
  return totals;
}
