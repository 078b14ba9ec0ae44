//! One `Submit` call to a scheduler.

use std::pin::Pin;

use cupel_common::Result;
use cupel_proto::request::Event;
use cupel_proto::{JOB_ID_HEADER, JobEvent, SubmitJobRequest, format_root_cause};
use serde_json::Value;
use tokio::sync::mpsc::Sender;
use tonic::{Response, Streaming};

pub struct JobCall {
    pub job_id: Option<String>,
    /// Dropping it cancels the job.
    request_sender: Option<Sender<SubmitJobRequest>>,
    events: Streaming<JobEvent>,
    has_received_rows: bool,
}

impl JobCall {
    pub fn new(request_sender: Sender<SubmitJobRequest>, response: Response<Streaming<JobEvent>>) -> Self {
        let job_id = response.metadata().get(JOB_ID_HEADER).and_then(|value| value.to_str().ok()).map(str::to_owned);
        Self { job_id, request_sender: Some(request_sender), events: response.into_inner(), has_received_rows: false }
    }

    /// Whether the job was not cancelled, and submitting it again would deliver no row twice.
    pub fn is_repeatable(&self) -> bool {
        self.request_sender.is_some() && !self.has_received_rows
    }

    /// Returns the job's result, or else why the connection was lost. Cancels the job when `cancellation` completes.
    pub async fn receive_events(
        &mut self,
        on_event: &mut impl FnMut(Event),
        mut cancellation: Pin<&mut impl Future<Output = ()>>,
    ) -> Result<Result<Value>, String> {
        loop {
            let message = tokio::select! {
                message = self.events.message() => message.map_err(|status| format_root_cause(&status))?,
                () = &mut cancellation, if self.request_sender.is_some() => {
                    self.request_sender = None;
                    continue;
                }
            };
            match Event::try_from(message.ok_or("the scheduler closed the stream")?) {
                Ok(Event::Finished(result)) => return Ok(result),
                Ok(event) => {
                    self.has_received_rows |= matches!(event, Event::Rows(_));
                    on_event(event);
                }
                Err(error) => return Ok(Err(error)),
            }
        }
    }
}
