package cluster

import (
	"strings"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"

	"muster/internal/testing/expect"
	"muster/pb"
)

func TestTheStatusNamesAMemberWhoseClockIsOff(t *testing.T) {
	const skew = 60*24*time.Hour + time.Hour
	leader := startFounder(t)
	learner := leader.addMember(t, "b")

	list, err := etcdserverpb.NewClusterClient(leader.socket).MemberList(t.Context(), &etcdserverpb.MemberListRequest{})
	expect.NoError(t, err)
	report := &pb.MemberReport{}
	for _, m := range list.Members {
		if m.IsLearner {
			report.EtcdId = m.ID
			report.PeerUrl = m.PeerURLs[0]
		} else {
			report.LeaderId = m.ID
		}
	}

	// The report is repeated, because the learner's own reports come in between.
	client := pb.NewMembershipClient(leader.dial(t, learner.clientTLS(t).member))
	expect.Eventually(t, "the warning", func() bool {
		report.Time = pb.Time(time.Now().Add(skew))
		_, err := client.CheckIn(t.Context(), report)
		expect.NoError(t, err)
		status, err := leader.control.GetCluster(t.Context(), &pb.GetClusterRequest{})
		expect.NoError(t, err)
		return strings.Contains(status.String(), "the clock of node b is 60d ahead of the leader's")
	})
}
