// Migration of data that older releases stored in the browser.

import { getExampleKey, isExampleImage, uploadExampleImage } from "./files.js";
import { createProject } from "./projects.js";
import { commitEdit, createEmptyState, project } from "./store.js";

const LEGACY_STORAGE_KEY = "project";

function convertLegacyImage({ id, name, width, height, example }) {
  return { key: example ? getExampleKey(name) : id, file: id, name, width, height };
}

/**
 * Version 0.1 kept one project in localStorage and did not persist its images. Move that project to the server, where
 * its images show as missing until the user adds them again. Resolves to false if there is no such project.
 */
export async function migrateLegacyProject() {
  const legacyProject = JSON.parse(localStorage.getItem(LEGACY_STORAGE_KEY));
  if (!legacyProject?.images.length) return false;
  const { frames, fps, loop, model, preset, seed } = legacyProject.settings;
  const state = {
    ...createEmptyState(),
    images: legacyProject.images.map(convertLegacyImage),
    segments: legacyProject.segments,
    ease: legacyProject.ease,
    settings: { frames, fps, loop, model, options: { preset, seed: String(seed) } },
  };
  await createProject("From this browser", state);
  localStorage.removeItem(LEGACY_STORAGE_KEY);
  for (const image of project.images.filter(isExampleImage)) {
    const uploaded = await uploadExampleImage(image.name);
    image.file = uploaded.file;
  }
  commitEdit("finding the example's images");
  return true;
}
