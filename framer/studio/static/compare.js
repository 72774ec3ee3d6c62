// The dialog that compares two render jobs with a wipe. Both videos play at the same fraction of their durations.

import { clamp } from "./curves.js";
import { createHtml, getElement } from "./dom.js";

// The drift in seconds at which the right video is resynchronized.
const MAX_DRIFT_PLAYING = 0.06;
const MAX_DRIFT_PAUSED = 0.001;
const MAX_PLAYBACK_RATE = 16; // Browsers support rates from 1/16 to 16.

const dialog = getElement("compare-dialog");
const wipeContainer = getElement("wipe-container");
const wipeSlider = getElement("wipe-position");
const timeSlider = getElement("compare-time");
const playButton = getElement("compare-play");
const videos = [...dialog.querySelectorAll("video")];
const jobSelects = [...dialog.querySelectorAll("select")];
let jobs = [];

/** `finishedJobs` are { name, description, videoUrl }. The last two are selected initially. */
export function openComparison(finishedJobs) {
  jobs = finishedJobs;
  for (const [index, select] of jobSelects.entries()) {
    select.replaceChildren(...jobs.map(({ name, description }) => createHtml("option", {}, `${name}: ${description}`)));
    select.selectedIndex = jobs.length - 2 + index;
  }
  dialog.showModal();
  loadVideos();
  requestAnimationFrame(synchronizeVideos);
}

function loadVideos() {
  for (const [index, video] of videos.entries()) {
    video.src = jobs[jobSelects[index].selectedIndex].videoUrl;
  }
  setPlaying(true);
}

function setPlaying(isPlaying) {
  for (const video of videos) {
    // play() rejects if the source changes before playback has started.
    if (isPlaying) video.play().catch(() => {});
    else video.pause();
  }
  playButton.textContent = isPlaying ? "Pause" : "Play";
}

function synchronizeVideos() {
  if (!dialog.open) return;
  const [left, right] = videos;
  if (left.duration && right.duration) {
    const durationRatio = right.duration / left.duration;
    const expectedTime = durationRatio * left.currentTime;
    const maxDrift = left.paused ? MAX_DRIFT_PAUSED : MAX_DRIFT_PLAYING * Math.max(1, durationRatio);
    right.playbackRate = clamp(durationRatio, 1 / MAX_PLAYBACK_RATE, MAX_PLAYBACK_RATE);
    if (!right.seeking && Math.abs(right.currentTime - expectedTime) > maxDrift) right.currentTime = expectedTime;
    timeSlider.value = left.currentTime / left.duration;
  }
  requestAnimationFrame(synchronizeVideos);
}

function renderWipe() {
  wipeContainer.style.setProperty("--wipe-position", `${wipeSlider.value}%`);
}

function handleWipeDrag({ buttons, clientX, pointerId }) {
  if (!buttons) return;
  const { left, width } = wipeContainer.getBoundingClientRect();
  wipeContainer.setPointerCapture(pointerId);
  wipeSlider.value = (100 * (clientX - left)) / width;
  renderWipe();
}

wipeContainer.onpointerdown = handleWipeDrag;
wipeContainer.onpointermove = handleWipeDrag;
wipeSlider.oninput = renderWipe;
timeSlider.oninput = () => {
  setPlaying(false);
  videos[0].currentTime = timeSlider.value * videos[0].duration;
};
for (const select of jobSelects) select.onchange = loadVideos;
playButton.onclick = () => setPlaying(videos[0].paused);
dialog.onclose = () => setPlaying(false);
renderWipe();
