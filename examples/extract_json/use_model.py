"""Ask the trained model about a new message, with transformers alone."""

from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("outputs/grpo/model")
trained = AutoModelForCausalLM.from_pretrained("outputs/grpo/model")

prompt = 'Extract "name" and "city" as JSON.\n\nMessage: Can Jonas pick it up in Hamburg tomorrow?'
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
)
output = trained.generate(**inputs, max_new_tokens=32, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
