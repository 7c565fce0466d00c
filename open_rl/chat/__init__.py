"""Takes chat messages and gives token ids, by way of the model's own chat template.

`template.Chat` renders conversations, and `codec` tokenises the text. For supervised data, `masks`
finds the tokens to train on. For episodes of several turns, `transcript` builds each turn's context
and `tool_calls` parses the replies. No module has code for one template: `template_format` probes
what a template expects, and `sentinels` finds where it puts each message.
"""
