// HTTP client of the server's API. The server may have evicted an image since its upload.

async function sendRequest(path, body) {
  const response = await fetch(path, body && { method: "POST", body }).catch(() => {
    throw new Error("The server does not answer. Start it again, and your work will go on.");
  });
  if (response.ok) return response;
  const { error, like_index: exampleIndex } = await response
    .json()
    .catch(() => ({ error: response.statusText }));
  throw Object.assign(new Error(error), { status: response.status, exampleIndex });
}

const readDataUrl = (blob) =>
  new Promise((resolve) => {
    Object.assign(new FileReader(), {
      onload: (event) => resolve(event.target.result),
    }).readAsDataURL(blob);
  });

class UploadedImage {
  // Stores the bytes, since the file may move, and the preview, since the server may stop.
  // `sample` is the name of the sample, if the image is one.
  static async from(file, sample) {
    if (file.size > data.max_bytes) {
      throw new Error(`${file.name}: past the limit of ${data.max_bytes / 1e6} MB`);
    }
    const bytes = await file.arrayBuffer().catch(() => {
      throw new Error(`${file.name}: cannot be read as an image`);
    });
    const image = Object.assign(new UploadedImage(), { name: file.name, bytes, sample });
    await image.uploadBytes();
    image.preview = await readDataUrl(await (await image.callRoute("photo")).blob());
    return image;
  }

  async uploadBytes() {
    if (!this.bytes) throw new Error(`The server no longer has ${this.name}. Choose it again.`);
    const parameters = new URLSearchParams({ name: this.name });
    const { scene, width, height } = await (
      await sendRequest(`api/scenes?${parameters}`, this.bytes)
    ).json();
    Object.assign(this, { scene: `api/scenes/${scene}`, size: [width, height] });
  }

  async callRoute(route, query) {
    const sendSceneRequest = () =>
      sendRequest(`${this.scene}/${route}`, query && JSON.stringify(query));
    return sendSceneRequest().catch(async (error) => {
      if (error.status !== 404) throw error;
      await (this.pendingUpload ||= this.uploadBytes().finally(() => {
        this.pendingUpload = null;
      }));
      return sendSceneRequest();
    });
  }

  // Returns the phrases in the format of `renderPredictions`, and the server's warnings.
  async fetchPredictions({ text, mode, threshold, masks, examples }) {
    const [route, fields] = {
      every: ["find", {}],
      one: ["find", { top_k: 1 }],
      caption: ["ground", { caption: true }],
      like: ["find", { like: examples.map((box) => ({ box })) }],
    }[mode];
    const responseBody = await (
      await this.callRoute(route, { text, threshold, masks, ...fields })
    ).json();
    const phrases = responseBody.phrases.map((phrase) => ({
      ...phrase,
      found: responseBody.groundings.filter(({ span }) => span[0] === phrase.span[0]),
    }));
    return { phrases, warnings: responseBody.warnings };
  }

  // Returns the URL of the explanation for the same query as `fetchPredictions`.
  async getExplanationUrl({ text, mode, threshold }) {
    await this.callRoute("photo");
    const fields = {
      every: { every: true },
      one: { every: true, top_k: 1 },
      caption: { caption: true },
      like: { every: true }, // Only a query without examples has an explanation.
    };
    const parameters = new URLSearchParams({ text, threshold, ...fields[mode] });
    return new URL(`${this.scene}/explanation?${parameters}`, location.href);
  }
}
