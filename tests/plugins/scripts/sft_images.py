"""TRL's SFTTrainer on chats with images, for a small random LLaVA that the script builds."""

import sys

import numpy as np
import transformers
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from trl import SFTConfig, SFTTrainer

text_folder, method = sys.argv[1:]
transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(text_folder, extra_special_tokens={"image_token": "<image>"})
processor = transformers.LlavaProcessor(
    transformers.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28),
    tokenizer,
    patch_size=14,
    vision_feature_select_strategy="default",
    num_additional_image_tokens=1,
    chat_template=(
        "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<eos>{% endfor %}"
    ),
)
vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
config = transformers.LlavaConfig(
    text_config=transformers.AutoConfig.from_pretrained(text_folder, vocab_size=len(tokenizer)),
    vision_config=transformers.CLIPVisionConfig(image_size=28, patch_size=14, **vision),
    image_token_index=tokenizer.image_token_id,
    vision_feature_layer=-1,
)
transformers.LlavaForConditionalGeneration(config).save_pretrained("base")
processor.save_pretrained("base")

images = [Image.fromarray(pixels) for pixels in np.random.randint(256, size=(12, 28, 28, 3), dtype=np.uint8)]
messages = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "Noise."}]
trainer = SFTTrainer(
    "base",
    SFTConfig("out", max_steps=6, per_device_train_batch_size=2, learning_rate=2e-3, logging_steps=1, use_cpu=True),
    train_dataset=Dataset.from_list([{"messages": messages, "images": [image]} for image in images]),
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if method == "lora" else None,
)
trainer.train()
trainer.save_model("out")
