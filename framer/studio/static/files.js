// Import of images, videos, drags files and the example, and export of the drags file.

import { isAbortError, requestJson, requestStream, session } from "./api.js";
import { normalizeState } from "./controls.js";
import { createHtml } from "./dom.js";
import { waitForDragEnd } from "./drag.js";
import { setKeyframes } from "./keyframes.js";
import { mergeStates } from "./merge.js";
import {
  createHiddenProject,
  createProject,
  DEFAULT_PROJECT_NAME,
  openHiddenProject,
  renameProject,
} from "./projects.js";
import {
  commitEdit,
  createPairRequest,
  getMedia,
  getMissingMedia,
  getProjectRoute,
  hasCompleteMedia,
  project,
  projectInfo,
  waitForPendingEdits,
} from "./store.js";
import { ensurePeriod, formatList } from "./text.js";
import { dismissToast, runWithProgress, showToast } from "./toasts.js";
import { generateId } from "./values.js";

const EXAMPLE_NAME = "Example";
const START_WORD = /^(start|first|begin|before|from)$/;
const END_WORD = /^(end|last|final|after|to)$/;
const VIDEO_EXTENSION = /\.(mkv|mov|avi|mts|m2ts|ts|mpg|flv|wmv|mxf)$/i;
const ASPECT_RATIO_TOLERANCE = 0.01;
const HEADER_BYTES = 2 ** 16;
const MAX_GIF_SCAN_BYTES = 2 ** 25;
const GIF_CONTROL_EXTENSION = "\x21\xf9\x04";
const WEBP_FLAGS_OFFSET = 20;
const WEBP_ANIMATION_FLAG = 2;
const DEFAULT_SPEED = 0.25;
const OBJECT_URL_LIFETIME_MS = 60_000;

const isDragsFile = (file) => /\.json$/i.test(file.name);
const isVideoFile = (file) => file.type.startsWith("video/") || VIDEO_EXTENSION.test(file.name);
const removeExtension = (fileName) => fileName.replace(/(.)\.[^.]*$/, "$1");

/** Whether `file` is a GIF, WebP or PNG with several frames. */
async function isAnimation(file) {
  const readText = async (blob) => new TextDecoder("latin1").decode(await blob.arrayBuffer());
  const header = await readText(file.slice(0, HEADER_BYTES)).catch(() => "");
  if (header.startsWith("PNG", 1)) return header.split("IDAT")[0].includes("acTL");
  if (header.startsWith("WEBPVP8X", 8)) return (header.charCodeAt(WEBP_FLAGS_OFFSET) & WEBP_ANIMATION_FLAG) !== 0;
  if (!header.startsWith("GIF8")) return false;
  // Each frame has a graphic control extension, which for a later frame follows a block terminator.
  const content = await readText(file.slice(0, MAX_GIF_SCAN_BYTES));
  return content.includes(`\0${GIF_CONTROL_EXTENSION}`, content.indexOf(GIF_CONTROL_EXTENSION));
}

export const getExampleKey = (fileName) => `${EXAMPLE_NAME} ${fileName}`;
export const isExampleImage = (image) => image.key.startsWith(EXAMPLE_NAME);

function getSortKey(fileName) {
  const splitCamelCase = removeExtension(fileName).replace(/([a-z])([A-Z])/g, "$1 $2");
  const words = splitCamelCase.toLowerCase().match(/\p{L}+|\d+/gu) ?? [];
  const tokens = words.map((word) => {
    if (START_WORD.test(word)) return "0";
    return END_WORD.test(word) ? "zzzz" : word;
  });
  return [...tokens, "_", fileName].join(" ");
}

/** Natural sort by name, in which words such as "start" come first and words such as "end" come last. */
export function sortFiles(files) {
  return files.toSorted((a, b) => getSortKey(a.name).localeCompare(getSortKey(b.name), "en", { numeric: true }));
}

/** `kind` is "image", "video" or "drags". */
function checkFileSize(kind, file) {
  const maxBytes = session.limits[kind];
  if (file.size > maxBytes) throw new Error(`the file size exceeds the limit of ${maxBytes / 2 ** 20} MB`);
}

/** Resolves to the stored media: { file, name, width, height }. */
async function uploadMedia(kind, file, projectId = projectInfo.id) {
  checkFileSize(kind, file);
  const route = `projects/${projectId}/media/${kind}?${new URLSearchParams({ name: file.name })}`;
  const media = await runWithProgress(`Reading ${file.name}`, ({ signal }) => requestJson(route, file, { signal }));
  projectInfo.missingFiles.delete(media.file);
  return media;
}

/** Run `processFile` on each file in turn and return the results. A failure is added to `report.errors`. */
async function processFiles(files, report, processFile) {
  const projectId = projectInfo.id;
  const results = [];
  for (const file of files) {
    try {
      results.push(await processFile(file));
    } catch (error) {
      if (isAbortError(error)) throw error;
      report.errors.push(ensurePeriod(`${file.name}: ${error.message}`));
    }
    if (projectInfo.id !== projectId) throw new Error(`${file.name} was not added, because another project was opened`);
  }
  return results;
}

/** Upload `files` to the open project, or to a new one, which is opened only if one of them is readable. */
async function uploadFiles(kind, files, report, needsNewProject) {
  const projectId = needsNewProject ? await createHiddenProject() : projectInfo.id;
  const media = await processFiles(files, report, (file) => uploadMedia(kind, file, projectId));
  if (needsNewProject && media.length) await openHiddenProject(projectId);
  return media;
}

/** Import dropped or chosen files, and report the outcome in one toast. */
export async function importFiles(files) {
  const report = { errors: [], warnings: [], actions: {} };
  const imageFiles = sortFiles(files.filter((file) => !isDragsFile(file) && !isVideoFile(file)));
  dismissToast();
  // An animation is a video, unless it is needed as a keyframe, for which its first frame is used.
  const isVideo = imageFiles.length === 1 && project.images.length !== 1 && (await isAnimation(imageFiles[0]));
  if (isVideo) await importVideo(imageFiles[0], report);
  else if (imageFiles.length) await importImages(imageFiles, report);
  for (const file of files.filter(isVideoFile)) await importVideo(file, report);
  await processFiles(files.filter(isDragsFile), report, importDrags);
  const messages = [...report.errors, ...report.warnings];
  if (messages.length) {
    showToast(messages.filter(Boolean).join(" "), { isError: report.errors.length > 0, actions: report.actions });
  }
}

async function renameIfUntitled(fileName) {
  if (!projectInfo.name.startsWith(DEFAULT_PROJECT_NAME)) return;
  await renameProject(projectInfo.id, removeExtension(fileName), { unique: true });
}

/** Returns false if `keyframes` is already at the server's limit. */
function appendKeyframe(keyframes, image) {
  if (keyframes.length >= session.limits.images) return false;
  keyframes.push({ ...image, key: generateId() });
  return true;
}

function reportCroppedImages(images, reference, report) {
  const croppedImages = images.filter(({ width, height }) => {
    const relativeAspectRatio = (width * reference.height) / (height * reference.width);
    return Math.abs(relativeAspectRatio - 1) > ASPECT_RATIO_TOLERANCE;
  });
  if (!croppedImages.length) return;
  const names = formatList(croppedImages.map(({ name }) => name));
  const verb = croppedImages.length > 1 ? "are" : "is";
  report.warnings.push(`${names} ${verb} cropped to the shape of ${reference.name}.`);
}

function reportDuplicateImages(duplicates, report) {
  if (!duplicates.length) return;
  report.warnings.push(`The project has ${formatList(duplicates.map(({ name }) => name))} already.`);
  report.actions["Add again"] = () => {
    const keyframes = [...project.images];
    for (const image of duplicates) appendKeyframe(keyframes, image);
    setKeyframes(keyframes, "adding an image again");
  };
}

async function importImages(files, report) {
  const needsNewProject = project.video !== null || project.images.some(isExampleImage);
  const missingKeyframes = needsNewProject ? [] : getMissingMedia();
  const images = await uploadFiles("image", files, report, needsNewProject);
  if (!images.length) return;

  const keyframes = [...project.images];
  const duplicates = [];
  for (const image of images) {
    const relinkedKeyframes = missingKeyframes.filter(({ name, file }) => name === image.name || file === image.file);
    if (relinkedKeyframes.length) {
      for (const keyframe of relinkedKeyframes) {
        const index = keyframes.findIndex(({ key }) => key === keyframe.key);
        if (index >= 0) keyframes[index] = { ...keyframe, file: image.file };
      }
    } else if (project.images.some(({ file }) => file === image.file)) {
      duplicates.push(image);
    } else if (!appendKeyframe(keyframes, image)) {
      report.errors.push(`${image.name}: a clip can have at most ${session.limits.images} images.`);
    }
  }

  const wasEmpty = !project.images.length;
  const label = `adding ${images.length > 1 ? `${images.length} images` : images[0].name}`;
  const { warning } = await setKeyframes(keyframes, label);
  report.warnings.push(warning);
  if (wasEmpty) await renameIfUntitled(images[0].name);
  reportCroppedImages(images, keyframes[0], report);
  reportDuplicateImages(duplicates, report);
}

async function importVideo(file, report) {
  const isRelinking = project.video?.name === file.name && getMissingMedia().length > 0;
  const [media] = await uploadFiles("video", [file], report, getMedia().length > 0 && !isRelinking);
  if (!media) return;
  // A diffusion model needs seconds for each pair of frames, which is too slow as the default for a video.
  const isDiffusion = session.models.find(({ name }) => name === project.settings.model)?.is_diffusion;
  if (!isRelinking && isDiffusion) project.settings.model = "flow";
  const defaults = { start: 0, end: null, speed: [[0, DEFAULT_SPEED]], gaps: {}, extras: {} };
  project.video = { ...defaults, ...project.video, ...media };
  commitEdit(`adding ${file.name}`);
  await renameIfUntitled(file.name);
}

async function readAsBase64(file) {
  const reader = new FileReader();
  await new Promise((resolve) => {
    reader.onloadend = resolve;
    reader.readAsDataURL(file);
  });
  return reader.result.split(",")[1] ?? "";
}

async function importDrags(file) {
  if (!hasCompleteMedia()) throw new Error("a drags file needs a project with two images or a video: add them first");
  checkFileSize("drags", file);
  const projectId = projectInfo.id;
  const content = await readAsBase64(file);
  const baseState = structuredClone(project);
  const state = await runWithProgress(`Opening ${file.name}`, (options) =>
    requestStream(getProjectRoute("drags/open"), { state: baseState, content }, options),
  );
  await waitForDragEnd();
  if (projectInfo.id !== projectId) return;
  // Edits that were made during the request are kept, unless the file replaces them.
  Object.assign(project, mergeStates(baseState, normalizeState(state), project).state);
  commitEdit(`opening ${file.name}`);
}

export async function exportDrags() {
  await waitForPendingEdits();
  const content = await requestJson(getProjectRoute("drags/save"), createPairRequest());
  const href = URL.createObjectURL(new Blob([content], { type: "application/json" }));
  createHtml("a", { href, download: `${projectInfo.name} drags.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MS);
}

async function fetchExampleFile(fileName) {
  const response = await fetch(`examples/${fileName}`);
  return new File([await response.blob()], fileName);
}

export async function uploadExampleImage(fileName) {
  const media = await uploadMedia("image", await fetchExampleFile(fileName));
  return { ...media, key: getExampleKey(fileName) };
}

export async function openExample() {
  if (!projectInfo.id || getMedia().length) await createProject(EXAMPLE_NAME);
  else await renameProject(projectInfo.id, EXAMPLE_NAME, { unique: true });
  const images = await Promise.all(["start.jpg", "end.jpg"].map(uploadExampleImage));
  const dragsFile = await fetchExampleFile("drags.json");
  const { tracks } = JSON.parse(await dragsFile.text());
  project.images = images;
  project.segments = [{ tracks }];
  normalizeState(project);
  project.sample = structuredClone(tracks[0]);
  commitEdit("opening the example");
}
