"""Rendering conversations for a reward model, which sees each of them whole."""

from ..prefixes import get_shared_prefix
from . import presence
from .conversation import Conversation
from .renderer import ConversationRenderer, RenderedRow, Segment
from .template import TemplateError


class RewardRenderer(ConversationRenderer):
    """The prompt followed by a completion is the text that `apply_chat_template` gives for all messages."""

    def _render_row(self, conversation: Conversation) -> RenderedRow:
        rendered, texts = super()._render_row(conversation), []
        for completion in conversation.completions:
            messages = conversation.prompt + completion
            text = self._render(conversation.tools, messages, False)
            try:
                presence.check_context(text, messages, self.template.source)
                if presence.omits_reasoning(text, messages[-1]):
                    raise TemplateError("would lose the assistant's reasoning")
            except TemplateError as error:
                raise TemplateError(
                    f"{error} in a finished conversation, which is what a reward model reads; "
                    "pass another template as --data.chat_template, or --data.template inst"
                ) from error
            texts.append(text)
        prompt = get_shared_prefix(rendered.prompt, *texts)
        # A reward model scores no single token.
        completions = [[Segment(text[len(prompt) :], False)] for text in texts]
        return RenderedRow(prompt, completions, rendered.omits_prompt_reasoning)
