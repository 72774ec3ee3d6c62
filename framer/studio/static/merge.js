// Three-way merge of project states, for concurrent edits in two tabs.
//
// The rule: each path, object and setting is merged on its own, and if both tabs changed the same one, the tab that
// saves later (`local`) wins and the conflict is named.

import { adaptPaths, assignControls, findPairIndex, hasValidTrim, isObject, listControls } from "./controls.js";
import { isDeepEqual } from "./values.js";

/** What a notice calls a value, by its key. Model options and other keys are called by the key itself. */
const VALUE_NAMES = {
  images: "the images",
  video: "the video",
  ease: "the clip's timing",
  start: "the in point",
  end: "the out point",
  speed: "the speed curve",
  frames: "the number of frames",
  fps: "the frame rate",
};

const isPlainObject = (value) => value?.constructor === Object;

/** Merge one indivisible value. `conflicts` is the set of names to which a conflict is added. */
function mergeValue(base, local, remote, name, conflicts) {
  if (isDeepEqual(base, local)) return remote;
  if (!isDeepEqual(base, remote) && !isDeepEqual(local, remote)) conflicts.add(name);
  return local;
}

/** Merge nested objects key by key. Arrays are indivisible. */
function mergeFields(base, local, remote, conflicts) {
  const entries = Object.keys({ ...local, ...remote }).map((key) => {
    const values = [base?.[key], local[key], remote[key]];
    // The edits of two different videos cannot be combined.
    const isDivisible = isPlainObject(local[key]) && isPlainObject(remote[key]) && local[key].file === remote[key].file;
    const name = VALUE_NAMES[key] ?? `the ${key.replaceAll("_", " ")}`;
    return [key, isDivisible ? mergeFields(...values, conflicts) : mergeValue(...values, name, conflicts)];
  });
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined));
}

/** For example "object 2" or "the path from (60, 280) in pair 3". */
function describeControl(control, state) {
  const pairIndex = findPairIndex(control, state);
  let location = "";
  if (pairIndex >= 0 && state.video) location = ` after frame ${pairIndex}`;
  else if (pairIndex >= 0 && state.images.length > 2) location = ` in pair ${pairIndex + 1}`;
  if (isObject(control)) return `object ${control.number}${location}`;
  const position = control.points[0].map(Math.round).join(", ");
  return `the ${control.points.length > 1 ? "path from" : "pin at"} (${position})${location}`;
}

/** Each version is undefined where the control does not exist. An object's curve is merged apart from its mask. */
function mergeControl(versions, state, conflicts) {
  const name = describeControl(versions.findLast(Boolean), state);
  const [, local, remote] = versions;
  if (!local || !remote || !isObject(local)) return mergeValue(...versions, name, conflicts);
  const curve = mergeValue(...versions.map((version) => version?.curve), `the timing of ${name}`, conflicts);
  const shapes = versions.map((version) => version && { ...version, curve: null, number: null });
  return { ...mergeValue(...shapes, name, conflicts), curve, number: remote.number };
}

const omitControls = (state) => ({
  ...state,
  segments: [],
  detached: [],
  video: state.video && { ...state.video, gaps: {} },
});

/** Combine the changes that two states made to `base`. Returns { state, conflicts }, with the conflicts as names. */
export function mergeStates(base, local, remote) {
  const conflicts = new Set();
  const sides = [base, local, remote];
  const state = structuredClone(mergeFields(...sides.map(omitControls), conflicts));
  // Two changes can be valid separately and invalid together.
  if (state.video && state.images.length) {
    Object.assign(state, structuredClone({ images: local.images, video: local.video }));
    conflicts.add(local.video ? VALUE_NAMES.images : VALUE_NAMES.video);
  }
  if (state.video && !hasValidTrim(state.video)) {
    const key = state.video.start === local.video.start ? "end" : "start";
    state.video[key] = local.video[key];
    conflicts.add(VALUE_NAMES[key]);
  }

  const controlMaps = sides.map((side) => {
    const controls = adaptPaths(listControls(side), side.images, state.images);
    return new Map(controls.map((control) => [control.id, control]));
  });
  const [baseControls, localControls, remoteControls] = controlMaps;
  const controls = [];
  // The remote controls come first, so that they keep their order and numbers.
  for (const id of new Set([...remoteControls.keys(), ...localControls.keys()])) {
    const control = mergeControl(
      controlMaps.map((map) => map.get(id)),
      state,
      conflicts,
    );
    if (!control) continue;
    controls.push(control);
    const isEdited = !isDeepEqual(control, baseControls.get(id));
    const wasDetached = [local, remote].some(({ detached }) => detached.some((other) => other.id === id));
    if (isEdited && !wasDetached && findPairIndex(control, state) < 0) conflicts.add(describeControl(control, state));
  }
  assignControls(state, structuredClone(controls));
  return { state, conflicts: [...conflicts] };
}
