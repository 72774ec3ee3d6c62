// The page of a user study. It must work from a file: URL, so it makes no requests except for images.
const FRAMES_PER_SECOND = 6;
const CSV_HEADER = "participant,trial,position,choice";

const study = JSON.parse(document.getElementById("study-data").textContent);
const storageKey = `framer-study-${study.id}`;
const videoGrid = document.querySelector("main");
const statusText = document.getElementById("status");
const undoButton = document.getElementById("undo");
const saveButton = document.getElementById("save");

// `trials` holds the video IDs of each set in display order, and `votes` the chosen index for each finished trial.
let session = loadSession() ?? createSession();
let players = []; // a canvas and its images for each video on display
let frameIndex = 0;
let loadCount = 0;

// Fisher-Yates shuffle.
function shuffleItems(items) {
  const shuffled = [...items];
  for (let index = shuffled.length - 1; index > 0; index--) {
    const otherIndex = Math.floor(Math.random() * (index + 1));
    [shuffled[index], shuffled[otherIndex]] = [shuffled[otherIndex], shuffled[index]];
  }
  return shuffled;
}

function createSession() {
  const randomWords = [...crypto.getRandomValues(new Uint32Array(2))];
  const participant = `p${randomWords.map((word) => word.toString(36)).join("")}`;
  return { participant, trials: shuffleItems(study.trials.map(shuffleItems)), votes: [] };
}

function loadSession() {
  try {
    return JSON.parse(localStorage.getItem(storageKey));
  } catch {
    return null; // Storage is disabled.
  }
}

function storeSession() {
  try {
    localStorage.setItem(storageKey, JSON.stringify(session));
  } catch {
    window.onbeforeunload = (event) => event.preventDefault(); // The votes would not survive a reload.
  }
}

function loadImage(url) {
  return new Promise((resolve, reject) => {
    const image = Object.assign(new Image(), { onload: () => resolve(image), onerror: reject });
    image.src = url;
  });
}

function createPlayer(images, index) {
  const button = videoGrid.appendChild(document.createElement("button"));
  const canvas = Object.assign(document.createElement("canvas"), { width: images[0].width, height: images[0].height });
  button.append(canvas, `Video ${index + 1}`);
  button.onclick = (event) => {
    if (event.detail < 2) recordVote(index); // The second click of a double click would vote on the next set.
  };
  return { canvas, images };
}

async function showTrial() {
  storeSession();
  const loadIndex = ++loadCount;
  const { trials, votes } = session;
  players = [];
  videoGrid.replaceChildren();
  undoButton.disabled = saveButton.disabled = votes.length === 0;
  if (votes.length === trials.length) {
    statusText.textContent = "You have rated every set. Please save your votes. Thank you!";
    return;
  }
  statusText.textContent = `Set ${votes.length + 1} of ${trials.length}`;
  const loadVideo = (videoId) => Promise.all(study.frameNames.map((name) => loadImage(`videos/${videoId}/${name}`)));
  const videos = await Promise.all(trials[votes.length].map(loadVideo)).catch(() => null);
  if (loadIndex !== loadCount) return; // Another trial was requested while the images were loading.
  if (!videos) {
    statusText.textContent = "The videos cannot be loaded: keep this page next to its videos directory, and reload it.";
    return;
  }
  players = videos.map(createPlayer);
  frameIndex = 0;
  drawNextFrame();
}

function drawNextFrame() {
  for (const { canvas, images } of players) canvas.getContext("2d").drawImage(images[frameIndex], 0, 0);
  frameIndex = (frameIndex + 1) % study.frameNames.length;
}

function recordVote(index) {
  if (!players[index]) return;
  session.votes.push(index);
  showTrial();
}

function saveVotes() {
  const { participant, trials, votes } = session;
  const rows = votes.map((index, trialIndex) => [participant, trialIndex + 1, index + 1, trials[trialIndex][index]]);
  const file = new Blob([`${[CSV_HEADER, ...rows].join("\n")}\n`], { type: "text/csv" });
  const link = document.createElement("a");
  Object.assign(link, { href: URL.createObjectURL(file), download: `votes-${participant}.csv` }).click();
}

saveButton.onclick = saveVotes;
undoButton.onclick = () => {
  session.votes.pop();
  showTrial();
};
document.getElementById("restart").onclick = () => {
  if (session.votes.length && !confirm("Start again as a new participant? Votes that are not saved are lost.")) return;
  session = createSession();
  showTrial();
};
document.onkeydown = (event) => {
  if (!(event.repeat || event.ctrlKey || event.altKey || event.metaKey)) recordVote(Number(event.key) - 1);
};
setInterval(drawNextFrame, 1000 / FRAMES_PER_SECOND);
showTrial();
