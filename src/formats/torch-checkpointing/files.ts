export const METADATA_FILE = "metadata.pkl";

/** Matches the item, the rank and the extension. */
export const ITEM_FILE = /^(.+)_(0|[1-9]\d*)\.(pt|safetensors|json)$/;
