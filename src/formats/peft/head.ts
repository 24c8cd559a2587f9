// An adapter for classification is trained on a language model's body, under a new head. Merged, it is of another class.

import { numberedLabels } from "../../models/model-files.ts";
import { classesLike, findModel } from "../../models/transformers/model.ts";
import { place } from "../../models/transformers/names.ts";
import type { TransformersModel } from "../../models/transformers/structure.ts";
import type { Weights } from "../../models/weights.ts";
import type { Report } from "../../state/report.ts";
import { isJsonObject, type JsonObject } from "../../storage/json.ts";
import type { Adapter } from "./adapter.ts";

const CLASS_BY_TASK = new Map([
  ["SEQ_CLS", "ForSequenceClassification"],
  ["TOKEN_CLS", "ForTokenClassification"],
  ["QUESTION_ANS", "ForQuestionAnswering"],
]);
const HEAD = /(^|\.)(score|classifier(\.out_proj)?|qa_outputs)\.weight$/;

export interface TrainedModel {
  readonly model: TransformersModel | undefined;
  /** The base's weights that it has. */
  readonly weights: Weights;
  /** What its config says that the base's does not. */
  readonly settings: JsonObject;
}

/** The model that the adapter was trained as. */
export async function trainedModel(
  weights: Weights,
  config: JsonObject | undefined,
  { config: { json }, replacements }: Adapter,
  report: Report,
): Promise<TrainedModel> {
  const model = await findModel(config, [...weights.keys()]);
  const head = [...replacements].find(([name]) => HEAD.test(name))?.[1];
  const mapped = isJsonObject(json.auto_mapping) ? json.auto_mapping.base_model_class : undefined;
  const ending = CLASS_BY_TASK.get(String(json.task_type));
  const isTrainedAs = ({ className }: TransformersModel): boolean =>
    className === mapped || (ending !== undefined && className.endsWith(ending));
  const trained = model && head && [model, ...classesLike(model)].find(isTrainedAs);
  if (!model || !head || !trained) return { model, weights, settings: {} };

  const [own, others] = [trained, model].map((it) => place(it, weights.keys()).places);
  const isOtherHead = (name: string): boolean =>
    !own.has(name) && !/\.\d+\./.test(name) && (others.has(name) || name.startsWith("lm_head."));
  for (const [name, entry] of weights)
    if (isOtherHead(name)) report.omit(entry, `${trained.className} has no such head`);
  const [labels] = head.value.shape;
  const hasLabels = Object.keys(config?.id2label ?? {}).length === labels;
  const settings = {
    architectures: [trained.className],
    ...(!hasLabels && { ...numberedLabels(labels), ...(config?.num_labels !== undefined && { num_labels: labels }) }),
  };
  return { model: trained, weights: new Map([...weights].filter(([name]) => !isOtherHead(name))), settings };
}
