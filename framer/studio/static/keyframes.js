// The keyframe strip. Reordering the keyframes loses no path or object: see controls.js.

import {
  adaptPaths,
  assignControls,
  computePairScales,
  getSize,
  isObject,
  listControls,
  needsRescaling,
} from "./controls.js";
import {
  createButton,
  createHtml,
  createMenuButton,
  getElement,
  memoizeRender,
  replaceChildrenKeepingFocus,
} from "./dom.js";
import { resizeMask } from "./masks.js";
import {
  commitEdit,
  getImageUrl,
  getMissingMedia,
  getPairCount,
  project,
  projectInfo,
  trackPendingEdit,
  undoEdit,
  updateView,
  view,
} from "./store.js";
import { formatList, pluralize } from "./text.js";
import { showToast } from "./toasts.js";

const DRAG_MIME_TYPE = "application/x-framer-image";

const reverseButton = getElement("reverse-keyframes");

/** Crop and scale an object's mask to the first of `images`. The object is unchanged if none of it would remain. */
async function rescaleObject(object, images) {
  const size = getSize(images[0]);
  const [scale] = computePairScales(object, images);
  const mask = await resizeMask(
    object.mask,
    size,
    object.size.map((length) => length * scale),
  );
  return mask ? { ...object, size, mask } : object;
}

/** `key` is "tracks" or "regions". */
function countControls(key) {
  return project.segments.slice(0, getPairCount()).flatMap((segment) => segment[key]).length;
}

/** Replace the keyframes in one history step. Resolves to { hasChanged, warning }; `warning` may be empty. */
export async function setKeyframes(images, label) {
  const objects = listControls(project).filter((control) => isObject(control) && needsRescaling(control, images));
  const rescaledObjects = await trackPendingEdit(Promise.all(objects.map((object) => rescaleObject(object, images))));
  const oldTrajectoryCount = countControls("tracks");
  const oldRegionCount = countControls("regions");
  const controls = adaptPaths(listControls(project), project.images, images).map(
    (control) => rescaledObjects.find(({ id }) => id === control.id) ?? control,
  );
  project.images = structuredClone(images);
  assignControls(project, controls);
  const hasChanged = commitEdit(label, { trajectoryIndex: null, regionIndex: null });

  const trajectoryCount = Math.max(0, oldTrajectoryCount - countControls("tracks"));
  const regionCount = Math.max(0, oldRegionCount - countControls("regions"));
  const names = [
    trajectoryCount && pluralize(trajectoryCount, "path"),
    regionCount && pluralize(regionCount, "object"),
  ];
  const subject = formatList(names.filter(Boolean));
  const verb = trajectoryCount + regionCount > 1 ? "are" : "is";
  return { hasChanged, warning: subject && `${subject} ${verb} hidden until the images are in their former order.` };
}

async function setKeyframesWithToast(images, label, confirmation = "") {
  const { hasChanged, warning } = await setKeyframes(images, label);
  if (hasChanged) showToast(`${confirmation} ${warning}`.trim(), { actions: { Undo: undoEdit } });
}

function moveKeyframe(oldIndex, newIndex) {
  const image = project.images[oldIndex];
  const images = project.images.toSpliced(oldIndex, 1).toSpliced(newIndex, 0, image);
  return setKeyframesWithToast(images, `moving ${image.name}`);
}

function createThumbnail({ name, key, file }, index, images) {
  const isInCurrentPair = index === view.pairIndex || index === (view.pairIndex + 1) % images.length;
  // A thumbnail is cropped to the first keyframe, so it needs that file too.
  const isMissing = getMissingMedia().some((image) => image.file === file || image.file === images[0].file);
  const content = isMissing
    ? createHtml("span", {}, name)
    : createHtml("img", { src: `${getImageUrl(index)}?small=1`, alt: name, draggable: false });
  const actions = {
    "Move earlier": index > 0 && (() => moveKeyframe(index, index - 1)),
    "Move later": index < images.length - 1 && (() => moveKeyframe(index, index + 1)),
    Remove: () => setKeyframesWithToast(images.toSpliced(index, 1), `removing ${name}`, `Removed ${name}.`),
  };
  const itemAttributes = {
    class: isInCurrentPair ? "current" : "",
    draggable: true,
    ondragstart: ({ dataTransfer }) => dataTransfer.setData(DRAG_MIME_TYPE, index),
    ondrop: ({ dataTransfer }) => {
      if (!dataTransfer.types.includes(DRAG_MIME_TYPE)) return;
      moveKeyframe(Number(dataTransfer.getData(DRAG_MIME_TYPE)), index);
    },
  };
  return createHtml(
    "li",
    itemAttributes,
    createButton(content, () => updateView({ pairIndex: index }), { class: "thumbnail", title: name, "data-key": key }),
    createMenuButton(`More for ${name}`, actions, { "data-key": `menu-${key}` }),
  );
}

export const renderKeyframeStrip = memoizeRender(
  () => [projectInfo.id, view.pairIndex, project.images, getMissingMedia()],
  () => {
    replaceChildrenKeepingFocus(getElement("keyframes"), project.images.map(createThumbnail));
    getElement("keyframe-strip").hidden = !project.images.length;
    reverseButton.hidden = project.images.length < 2;
    reverseButton.textContent = project.images.length > 2 ? "⇄ Reverse" : "⇄ Swap";
  },
);

reverseButton.onclick = () => {
  const label = project.images.length > 2 ? "reversing the images" : "swapping the images";
  setKeyframesWithToast(project.images.toReversed(), label);
};
