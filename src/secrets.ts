export function schemeOf(path: string): string | undefined {
  return /^([a-z][a-z0-9+.-]+):\/\//i.exec(path)?.[1].toLowerCase();
}

/** A URL as messages may show it: without a user, a password, a query or a fragment. Any other path is unchanged. */
export function withoutSecrets(path: string): string {
  const scheme = schemeOf(path);
  if (!scheme) return path;
  // An object's key may hold `?` and `#`, and the Hub's `name@revision` is no user. A password may hold a bare `/`.
  const query = scheme === "s3" ? /\?[\w-]+=.*/s : /[?#].*/s;
  const user = scheme === "hf" ? /:\/\/[^/@]*:[^/]*@/ : /:\/\/(?:[^/@:]*:(?!\d+[/?#])[^@]*@)?(?:[^/?#]*@)?/;
  return path.replace(user, "://").replace(query, "");
}

/** The same for every URL in a message. */
export function hideSecrets(text: string): string {
  return text.replace(/\b[a-z][a-z0-9+.-]{1,15}:\/\/[^\s"]*[^\s"':,.)]/gi, withoutSecrets);
}
