// Keeps one tab's history of one project in step with the server. This module does not use the DOM.
//
// At most one save request is unconfirmed, and it is repeated unchanged until the server answers it. So the state that
// both sides have in common is always known, and it is the base of every merge.

import { normalizeState } from "./controls.js";
import { mergeStates } from "./merge.js";
import { formatList } from "./text.js";
import { generateId, isDeepEqual } from "./values.js";

const HTTP_BAD_REQUEST = 400;
const HTTP_NOT_FOUND = 404;
const HTTP_CONFLICT = 409;

const normalizeStoredState = (state) => normalizeState(state, (position) => position);

/**
 * `history` is { steps, index }, and is modified in place. `environment` has:
 *   request(path, body, options): like `requestJson`.
 *   storage: like `localStorage`, for the backups of unsaved edits.
 *   maxSteps: the length limit of the history.
 *   listOpenTabs(): resolves to the tab ids whose backups are still in use.
 *   waitUntilIdle(): resolves when the history may be replaced.
 *   onReplace(storedProject): called after that has happened. The argument is undefined unless the project was loaded.
 *   onNotice(text): reports an edit that was lost or recovered.
 */
export class ProjectSync {
  tabId = generateId();
  #saveCount = 0;
  #saved; // what the server had when it last answered: { revision, order, step }
  #unconfirmed = null; // { body, step }
  #adoptedKeys = new Set(); // of other tabs' backups, which stay in storage until their edits are safe
  #isClosed = false;

  constructor(projectId, history, environment) {
    Object.assign(this, { history, environment, route: `projects/${projectId}`, keyPrefix: `unsaved-${projectId}` });
  }

  get #currentStep() {
    return this.history.steps[this.history.index];
  }

  get #order() {
    return this.history.steps.map(({ id }) => id);
  }

  get isDirty() {
    if (this.#isClosed) return false;
    const hasChanged = this.#currentStep !== this.#saved.step || !isDeepEqual(this.#order, this.#saved.order);
    return hasChanged || this.#unconfirmed !== null;
  }

  /** Replace the history with `storedProject`, and merge the local edits that have not been saved into it. */
  load(storedProject) {
    const { revision, order, current, steps } = storedProject;
    const previous = this.#saved && { ...this.#saved, localStep: this.#currentStep };
    this.history.steps = order.map((id) => ({ ...steps[id], id, state: normalizeStoredState(steps[id].state) }));
    this.history.index = order.indexOf(current);
    this.#saved = { revision, order, step: this.#currentStep };
    if (previous) {
      const newSteps = this.history.steps.filter(({ id }) => !previous.order.includes(id));
      for (const { notice } of newSteps) if (notice) this.environment.onNotice(notice);
      this.#mergeStep(previous.step.state, previous.localStep);
    }
    this.environment.onReplace(storedProject);
  }

  /** Add a step with the changes from `baseState` to the state of `step`. Returns whether there were any. */
  #mergeStep(baseState, { label, state: localState }) {
    if (isDeepEqual(baseState, localState)) return false;
    const { history } = this;
    const { state, conflicts } = mergeStates(baseState, localState, this.#currentStep.state);
    if (isDeepEqual(state, this.#currentStep.state) && !conflicts.length) return false;
    const notice = conflicts.length
      ? `Two tabs made conflicting changes to ${formatList(conflicts)}. The version saved later is kept, and Undo brings back the other.`
      : "";
    const step = { id: generateId(), label, state, notice };
    history.steps = [...history.steps.slice(0, history.index + 1), step].slice(-this.environment.maxSteps);
    history.index = history.steps.length - 1;
    if (notice) this.environment.onNotice(notice);
    return true;
  }

  /** Copy the unsaved edits to storage, from which another tab recovers them if this one closes. */
  backUp() {
    if (this.#isClosed) return;
    const { storage } = this.environment;
    const key = `${this.keyPrefix}-${this.tabId}`;
    const sent = this.#unconfirmed && {
      revision: this.#unconfirmed.body.revision,
      state: this.#unconfirmed.step.state,
    };
    try {
      // `base`, `mine` and `sent` are keys of stored data.
      if (this.isDirty)
        storage.setItem(key, JSON.stringify({ base: this.#saved.step.state, mine: this.#currentStep, sent }));
      else storage.removeItem(key);
      for (const adoptedKey of this.#adoptedKeys) storage.removeItem(adoptedKey);
      this.#adoptedKeys.clear();
    } catch {
      // The storage quota is exceeded. The beforeunload prompt still protects the edits.
    }
  }

  close() {
    this.backUp();
    this.#isClosed = true;
  }

  async #listOrphanedKeys() {
    const { storage, listOpenTabs } = this.environment;
    const allKeys = Array.from({ length: storage.length }, (_, index) => storage.key(index));
    const keys = allKeys.filter((key) => key.startsWith(this.keyPrefix) && !this.#adoptedKeys.has(key));
    const tabIds = keys.length ? [this.tabId, ...(await listOpenTabs())] : [];
    return keys.filter((key) => !tabIds.some((tabId) => key.endsWith(tabId)));
  }

  #adoptBackup(key, appliedRevisions) {
    const { storage, onNotice } = this.environment;
    this.#adoptedKeys.add(key);
    try {
      const backup = JSON.parse(storage.getItem(key));
      if (!backup) return; // Another tab has adopted it.
      const { base, mine, sent } = backup;
      const baseState = appliedRevisions.includes(sent?.revision) ? sent.state : base;
      normalizeStoredState(mine.state);
      if (this.#mergeStep(normalizeStoredState(baseState), mine)) {
        onNotice(`Recovered the unsaved edits of a closed tab, up to ${mine.label}.`);
      }
    } catch {
      onNotice("The unsaved edits of a closed tab are corrupt, and could not be recovered.");
    }
  }

  /** Load the server's project, and merge this tab's unsaved edits and those of closed tabs into it. */
  async #pullProject() {
    const storedProject = await this.environment.request(this.route);
    const orphanedKeys = await this.#listOrphanedKeys();
    await this.environment.waitUntilIdle();
    if (this.#isClosed) return;
    // A poll that overlaps this tab's own save reports an older revision, and there is nothing to load.
    if (this.isDirty || storedProject.revision !== this.#saved.revision) this.load(storedProject);
    for (const key of orphanedKeys) this.#adoptBackup(key, storedProject.applied_revisions);
    if (orphanedKeys.length) this.environment.onReplace();
    this.backUp();
  }

  #createRequest() {
    const newSteps = this.history.steps.filter(({ id }) => !this.#saved.order.includes(id));
    this.#saveCount += 1;
    const body = {
      base: this.#saved.revision,
      revision: `${this.tabId}-${this.#saveCount}`,
      order: this.#order,
      current: this.#currentStep.id,
      steps: Object.fromEntries(newSteps.map((step) => [step.id, step])),
    };
    return { body, step: this.#currentStep };
  }

  /** Remove the step that `error` rejects, and its changes from the later steps. Rethrows an error about no step. */
  async #discardInvalidStep(error) {
    const [, stepId, reason] = /^steps\.(\w+)\.\S*: (.*)/.exec(error.message) ?? [];
    if (!stepId) throw error;
    await this.environment.waitUntilIdle();
    const { history } = this;
    const index = this.#order.indexOf(stepId);
    if (index < 0 || this.#isClosed) return;
    const [invalidStep, ...laterSteps] = history.steps.slice(index);
    const earlierSteps = index > 0 ? history.steps.slice(0, index) : [this.#saved.step];
    const repairedSteps = laterSteps.map((step) => {
      const { state } = mergeStates(invalidStep.state, step.state, earlierSteps.at(-1).state);
      return { ...step, state };
    });
    if (history.index >= index) history.index += earlierSteps.length - index - 1;
    history.steps = [...earlierSteps, ...repairedSteps];
    this.environment.onNotice(`Undid ${invalidStep.label}, which cannot be saved: ${reason}.`);
    this.environment.onReplace();
  }

  async #pushEdits() {
    const { request } = this.environment;
    this.#unconfirmed ??= this.#createRequest();
    const { body, step } = this.#unconfirmed;
    try {
      await request(this.route, body, { method: "PUT" });
    } catch (error) {
      if (error.status === HTTP_NOT_FOUND) {
        // Another tab deleted the project. Editing it restores it.
        await request(this.route, { deleted: false }, { method: "PATCH" });
        return;
      }
      if (error.status !== HTTP_CONFLICT && error.status !== HTTP_BAD_REQUEST) throw error;
      this.#unconfirmed = null;
      await (error.status === HTTP_CONFLICT ? this.#pullProject() : this.#discardInvalidStep(error));
      return;
    }
    this.#saved = { revision: body.revision, order: body.order, step };
    this.#unconfirmed = null;
  }

  /**
   * Save all edits. With the `serverRevision`, also load those of other tabs. Calls must not overlap.
   * If this rejects, the edits have been backed up, and a later call saves them.
   */
  async synchronize(serverRevision) {
    try {
      while (this.isDirty) await this.#pushEdits();
      if (serverRevision === undefined) return;
      if (serverRevision !== this.#saved.revision || (await this.#listOrphanedKeys()).length) await this.#pullProject();
      while (this.isDirty) await this.#pushEdits();
    } finally {
      this.backUp();
    }
  }
}
