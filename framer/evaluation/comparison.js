// The player of comparison.html. It must work from a file: URL, where a canvas's pixels cannot be read back.
const FRAMES_PER_SECOND = 6;
const DOUBLE_CLICK_ZOOM = 4;
const VIEWPORT_CENTER = [0.5, 0.5];

const { labels, clips } = JSON.parse(document.getElementById("player-data").textContent);
const panelGrid = document.querySelector("main");
const clipSelect = document.getElementById("clip");
const playButton = document.getElementById("play");
const frameSlider = document.getElementById("frame");
const frameCounter = document.getElementById("frame-counter");
const zoomSlider = document.getElementById("zoom");
const errorMapCheckbox = document.getElementById("errors");

// Points are [x, y] in [0, 1], relative to the image or to the viewport. Panel 0 shows the ground truth.
let images = []; // [panelIndex][frameIndex], undefined for an image that failed to load
let isPlaying = true;
let viewOrigin = [0, 0]; // the image point at the top left of the viewport
let viewCenter = VIEWPORT_CENTER; // the image point at its center

const panels = labels.map(createPanel);

function createPanel(label) {
  const figure = panelGrid.appendChild(document.createElement("figure"));
  figure.innerHTML = '<div class="view"><canvas></canvas></div><figcaption><b></b><span></span></figcaption>';
  figure.querySelector("b").textContent = label;
  addPanAndZoomHandlers(figure.firstChild);
  return { canvas: figure.querySelector("canvas"), caption: figure.querySelector("span") };
}

function loadImage(url) {
  const { promise, resolve } = Promise.withResolvers();
  const image = new Image();
  image.onload = () => resolve(image);
  image.onerror = () => resolve(undefined);
  image.src = url;
  return promise;
}

async function loadSelectedClip() {
  const clip = clips[clipSelect.selectedIndex];
  const loadedImages = await Promise.all(clip.frameUrls.map((urls) => Promise.all(urls.map(loadImage))));
  if (clip !== clips[clipSelect.selectedIndex]) return; // The selection changed while the images were loading.
  images = loadedImages;
  frameSlider.max = images[0].length - 1;
  const { width, height } = images[0][0] ?? { width: 1, height: 1 };
  panelGrid.style.setProperty("--panel", width > height ? "26rem" : "13rem");
  for (const [panelIndex, { canvas, caption }] of panels.entries()) {
    Object.assign(canvas, { width, height });
    caption.textContent = images[panelIndex].includes(undefined)
      ? "The frames are missing: keep this page in its report directory."
      : (clip.captions[panelIndex - 1] ?? "");
  }
  drawFrame();
}

function drawFrame() {
  frameCounter.value = `${frameSlider.value} / ${frameSlider.max}`;
  panelGrid.classList.toggle("errors", errorMapCheckbox.checked);
  for (const [panelIndex, { canvas }] of panels.entries()) {
    const context = canvas.getContext("2d");
    context.clearRect(0, 0, canvas.width, canvas.height);
    // The first layer is drawn unchanged on the cleared canvas. A second layer yields the absolute difference.
    context.globalCompositeOperation = "difference";
    const layerIndices = errorMapCheckbox.checked && panelIndex > 0 ? [panelIndex, 0] : [panelIndex];
    for (const layerIndex of layerIndices) {
      const image = images[layerIndex]?.[frameSlider.value];
      if (image) context.drawImage(image, 0, 0);
    }
  }
}

function stepFrame(offset) {
  const frameCount = Number(frameSlider.max) + 1;
  frameSlider.value = (frameSlider.valueAsNumber + offset + frameCount) % frameCount;
  drawFrame();
}

function setPlaying(value) {
  isPlaying = value;
  playButton.textContent = isPlaying ? "Pause" : "Play";
}

// Pan all panels so that `imagePoint` is at `viewportPoint`, as far as the image's borders allow.
function updateView(imagePoint, viewportPoint) {
  const scale = zoomSlider.valueAsNumber;
  const maxOrigin = 1 - 1 / scale;
  viewOrigin = imagePoint.map((value, axis) => Math.min(Math.max(value - viewportPoint[axis] / scale, 0), maxOrigin));
  viewCenter = toImagePoint(VIEWPORT_CENTER);
  const translation = `translate(${-100 * viewOrigin[0]}%, ${-100 * viewOrigin[1]}%)`;
  panelGrid.style.setProperty("--view", `scale(${scale}) ${translation}`);
  panelGrid.classList.toggle("zoomed", scale > 1);
}

function toImagePoint(viewportPoint) {
  return viewportPoint.map((value, axis) => viewOrigin[axis] + value / zoomSlider.valueAsNumber);
}

function addPanAndZoomHandlers(viewport) {
  function getViewportPoint(event) {
    const bounds = viewport.getBoundingClientRect();
    return [(event.clientX - bounds.left) / bounds.width, (event.clientY - bounds.top) / bounds.height];
  }

  viewport.onpointerdown = (downEvent) => {
    const anchorPoint = toImagePoint(getViewportPoint(downEvent));
    viewport.setPointerCapture(downEvent.pointerId);
    viewport.onpointermove = (moveEvent) => updateView(anchorPoint, getViewportPoint(moveEvent));
  };
  viewport.onlostpointercapture = () => {
    viewport.onpointermove = null;
  };
  viewport.ondblclick = (event) => {
    const clickedPoint = toImagePoint(getViewportPoint(event));
    zoomSlider.value = zoomSlider.valueAsNumber > 1 ? 1 : DOUBLE_CLICK_ZOOM;
    updateView(clickedPoint, VIEWPORT_CENTER);
  };
}

// A focused form control keeps the keys that it handles itself.
function handleKeyDown(event) {
  const frameOffset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (event.key === " " && !event.target.matches("button, select, [type=checkbox]")) {
    event.preventDefault();
    setPlaying(!isPlaying);
  } else if (frameOffset && !event.target.matches("select, [type=range]")) {
    event.preventDefault();
    setPlaying(false);
    stepFrame(frameOffset);
  }
}

clipSelect.append(...clips.map((clip) => new Option(clip.name)));
clipSelect.onchange = loadSelectedClip;
errorMapCheckbox.onchange = drawFrame;
playButton.onclick = () => setPlaying(!isPlaying);
zoomSlider.oninput = () => updateView(viewCenter, VIEWPORT_CENTER);
frameSlider.oninput = () => {
  setPlaying(false);
  drawFrame();
};
document.onkeydown = handleKeyDown;
setInterval(() => {
  if (isPlaying && images.length) stepFrame(1);
}, 1000 / FRAMES_PER_SECOND);
updateView(VIEWPORT_CENTER, VIEWPORT_CENTER);
if (clips.length) loadSelectedClip();
