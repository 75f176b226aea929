package allocrunner

import (
	"muster/nodeagent/internal/hostvolume"
	"muster/pb"
)

// offerVolume gives the node the host volume "store".
func (n *node) offerVolume(volume *pb.HostVolume) {
	volumes := map[string]*pb.HostVolume{"store": volume}
	n.config.Node.Info.HostVolumes = volumes
	n.config.HostVolumes = hostvolume.NewSet(volumes, n.config.DataDir, func() {}, n.config.Log)
}
