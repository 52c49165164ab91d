//! Continuous batching: requests join when there are pages for them, and leave when they end.

use crate::model::{Model, PAGE_SIZE, Recipe, Shape, Step};
use anyhow::{Result, ensure};
use std::collections::VecDeque;

struct Request {
    id: usize,
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    prompt_len: usize,
    most_tokens: usize,
    /// The tokens whose keys are in the cache.
    cached: usize,
    pages: Vec<u32>,
}

pub struct Engine<M> {
    model: M,
    shape: Shape,
    chunk: usize,
    capacity: usize,
    free_pages: Vec<u32>,
    submitted: usize,
    waiting: VecDeque<Request>,
    running: Vec<Request>,
}

impl<M: Model> Engine<M> {
    /// A step holds at most `chunk` tokens.
    pub fn new(model: M, Recipe { shape, pages, .. }: Recipe, chunk: usize) -> Self {
        let (free_pages, capacity) = ((0..pages as u32).collect(), pages * PAGE_SIZE);
        Self {
            model,
            shape,
            chunk: chunk.max(1),
            capacity,
            free_pages,
            submitted: 0,
            waiting: [].into(),
            running: vec![],
        }
    }

    /// Requests are numbered from 0.
    pub fn submit(&mut self, tokens: Vec<u32>, answer_len: usize) -> Result<()> {
        let (prompt_len, most_tokens) = (tokens.len(), tokens.len().saturating_add(answer_len));
        ensure!(prompt_len > 0 && answer_len > 0, "a prompt and its answer need a token each");
        ensure!(most_tokens <= self.capacity, "{most_tokens} tokens do not fit a cache of {}", self.capacity);
        self.waiting.push_back(Request {
            id: self.submitted,
            tokens,
            prompt_len,
            most_tokens,
            cached: 0,
            pages: vec![],
        });
        self.submitted += 1;
        Ok(())
    }

    pub fn is_busy(&self) -> bool {
        !self.waiting.is_empty() || !self.running.is_empty()
    }

    /// Runs the model once, shows `observe` the logits of each new token, and gives the answers that ended.
    pub fn step(&mut self, mut observe: impl FnMut(usize, &[f32])) -> Result<Vec<(usize, Vec<u32>)>> {
        let pages_of = |request: &Request| request.most_tokens.div_ceil(PAGE_SIZE);
        while let Some(mut request) =
            self.waiting.pop_front_if(|next| pages_of(next) <= self.free_pages.len())
        {
            request.pages = self.free_pages.split_off(self.free_pages.len() - pages_of(&request));
            self.running.push(request);
        }

        // Older requests come first, so decodes never wait for a long prompt, which gets what is left.
        let mut step = Step::default();
        for request in &mut self.running {
            let end = request.tokens.len().min(request.cached.saturating_add(self.chunk - step.tokens.len()));
            if end == request.cached {
                break;
            }
            let positions = std::mem::replace(&mut request.cached, end)..end;
            step.tokens.extend(&request.tokens[positions.clone()]);
            step.positions.extend(positions);
            step.ends.push(step.tokens.len() as u32);
            step.key_lens.push(end as u32);
            step.pages.push(request.pages.clone());
        }

        let logits = self.model.forward(&step)?;
        for (request, logits) in self.running.iter_mut().zip(logits.chunks(self.shape.vocab_size)) {
            if request.cached == request.tokens.len() {
                observe(request.id, logits);
                let best = (0..logits.len()).max_by(|a, b| logits[*a].total_cmp(&logits[*b]));
                request.tokens.extend(best.map(|token| token as u32));
            }
        }

        let stop = self.shape.eos_token_id;
        let ended = |request: &mut Request| {
            request.tokens.len() == request.most_tokens
                || request.tokens[request.prompt_len..].ends_with(&[stop])
        };
        let answers = self.running.extract_if(.., ended).map(|mut request| {
            self.free_pages.append(&mut request.pages);
            (request.id, request.tokens.split_off(request.prompt_len))
        });
        Ok(answers.collect())
    }
}
