export interface Rectangle {
  readonly x: number;
  readonly y: number;
  readonly width: number;
  readonly height: number;
}

/** Strings become text nodes. The page builds all its elements here, so no name is ever parsed as markup. */
export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className = "",
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function button(className: string, onClick: () => void, ...children: (Node | string)[]): HTMLButtonElement {
  return Object.assign(element("button", className, ...children), { onclick: onClick });
}

/** Text that loses its beginning when there is no room, since names differ most at their ends. */
export function nameCell(name: string): HTMLElement {
  return Object.assign(element("span", "name", element("bdi", "", name || "(unnamed)")), { title: name });
}

export function swatch(colour: string): HTMLElement {
  const made = element("i", "swatch");
  made.style.background = colour;
  return made;
}

const tip = element("div", "tip");

/** Shows the lines that `describe` gives for what is under the pointer. */
export function addTooltip(target: HTMLElement, describe: (event: MouseEvent) => string[] | undefined): void {
  target.onmouseleave = () => tip.remove();
  target.onmousemove = (event) => {
    const lines = describe(event);
    if (!lines) return tip.remove();
    tip.replaceChildren(...lines.map((line) => element("div", "", line)));
    document.body.append(tip);
    const above = event.clientY + tip.offsetHeight + 24 > innerHeight;
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
    tip.style.top = `${event.clientY + (above ? -tip.offsetHeight - 8 : 18)}px`;
  };
}
