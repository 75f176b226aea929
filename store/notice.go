package store

import (
	"cmp"
	"strconv"

	"google.golang.org/protobuf/proto"

	"muster/pb"
)

// maxNotices bounds a job's undelivered webhooks.
const maxNotices = 100

// Notify queues a webhook for each of the job's notify blocks that covers the
// outcome. It commits with the result that it tells of, so none is lost.
// subject tells this result from the job's others.
func (c *Change) Notify(outcome pb.Outcome, subject string, body *pb.Notification) {
	for i, hook := range c.spec().Notify {
		switch {
		case !hook.On.Covers(outcome):
		case c.job != nil && len(c.job.Notices)+len(c.Notices) >= maxNotices:
			c.Log(pb.Event_job, "a webhook was dropped, as %d are still undelivered", maxNotices)
		default:
			b, record := proto.CloneOf(body), c.Record
			if c.job != nil {
				record = cmp.Or(record, c.job.Record)
			}
			b.Id, b.Time, b.Namespace, b.Job = digest(record.Id, subject, strconv.Itoa(i)), pb.Time(c.now), c.Key.Namespace, c.Key.Name
			c.Notices = append(c.Notices, &pb.Notice{Url: hook.Url, Body: b})
		}
	}
}

// HasRoomForNotices reports whether news that can wait may be queued now, and still leave room for news that cannot.
func (c *Change) HasRoomForNotices() bool { return len(c.job.Notices)+len(c.Notices) < maxNotices/2 }

// DropNotice deletes a webhook that has been delivered, or given up on.
func (s *Store) DropNotice(job JobKey, id string) error {
	var t txn
	t.delete(job.notice(id))
	return s.commit(&t)
}
